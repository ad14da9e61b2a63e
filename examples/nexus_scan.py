"""Log a scan as NeXus, which any NeXus viewer can plot while it runs."""

import datetime
from pathlib import Path

import numpy as np

import chunkwright as cw

random = np.random.default_rng(0)
Path("scan.nxs").unlink(missing_ok=True)  # Mode "w" would keep all but the log.

with (
    cw.Log("scan.nxs", "x", group="entry/instrument", compression="gzip") as log,
    cw.Log("scan.nxs", group="entry/sample/temperature") as thermometer,
):
    entry = log.file["entry"]
    log.file.attrs["default"] = "entry"
    entry.attrs.update(NX_class="NXentry", default="data")
    entry["title"] = "Rocking curve"
    entry["instrument"].attrs["NX_class"] = "NXinstrument"
    entry["sample"].attrs["NX_class"] = "NXsample"
    entry["sample/temperature"].attrs["NX_class"] = "NXlog"

    for point, theta in enumerate(np.linspace(-1, 1, 41)):
        image = random.poisson(1 + 50 * np.exp(-20 * theta**2), (64, 64)).astype("u2")
        detector = {"data": image, "counts": image.sum()}
        log.append({"goniometer": {"value": theta}, "detector": detector})
        if point % 10 == 0:
            thermometer.append({"time": 0.5 * point, "value": random.normal(293, 0.1)})
        if point == 0:  # The columns exist from their first frame on.
            entry["instrument/goniometer"].attrs["NX_class"] = "NXpositioner"
            entry["instrument/detector"].attrs["NX_class"] = "NXdetector"
            entry["instrument/goniometer/value"].attrs["units"] = "degree"
            entry["sample/temperature/time"].attrs["units"] = "s"
            entry["sample/temperature/value"].attrs["units"] = "K"
            data = entry.create_group("data")
            data.attrs.update(NX_class="NXdata", signal="counts", axes="theta", theta_indices=0)
            for name, path in ("theta", "goniometer/value"), ("counts", "detector/counts"):
                column = entry["instrument"][path]
                column.attrs["target"] = column.name
                data.link(name, column)
            log.commit()

    entry["end_time"] = datetime.datetime.now(datetime.UTC).isoformat()

print(f"scan.nxs has {log.committed} points")
