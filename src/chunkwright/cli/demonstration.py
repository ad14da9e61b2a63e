"""The whole job on one file: plan, rechunk, verify, and time a read before and after."""

import math
import os
import tempfile
from contextlib import closing
from typing import Any

import numpy as np

from chunkwright.advice.snippets import shell_path
from chunkwright.advice.tables import dtype_text, shape_text
from chunkwright.advice.timing.queries import time_reads
from chunkwright.arrays.file import open as open_file
from chunkwright.copying.rechunk import rechunk
from chunkwright.copying.report import RechunkReport
from chunkwright.engine.routes import open_access
from chunkwright.errors import UnsupportedError
from chunkwright.formats.opening import open_tree
from chunkwright.model.frozen import frozen
from chunkwright.model.messages import file_error, printable
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Tree
from chunkwright.model.types import Shape
from chunkwright.model.units import MiB, format_seconds, format_size

_FIELD = {"time": 730, "lat": 120, "lon": 240}
_MOST_READ_NBYTES = 256 * MiB


@frozen
class Demonstration:
    """What the demo did and measured."""

    location: str | None
    """None for the synthetic field."""
    path: str
    spec: ArraySpec
    dim: str | int
    report: RechunkReport
    before_seconds: float
    after_seconds: float

    @property
    def chunks(self) -> Shape | None:
        return next(array.chunks for array in self.report.arrays if array.name == self.path)

    def to_dict(self) -> dict[str, Any]:
        return {
            "synthetic": self.location is None,
            "array": self.path,
            "read": self.dim,
            "read_seconds_before": self.before_seconds,
            "read_seconds_after": self.after_seconds,
            "rechunk": self.report.to_dict(),
        }

    def __str__(self) -> str:
        spec, ratio = self.spec, self.before_seconds / self.after_seconds
        along = self.dim if isinstance(self.dim, str) else f"axis {self.dim}"
        old, new = (shape_text(each) if each else "none" for each in (spec.chunks, self.chunks))
        change = f"{ratio:,.1f} times faster" if ratio >= 1 else f"{1 / ratio:,.1f} times slower"
        size, took = format_size(self.report.nbytes), format_seconds(self.report.seconds or 0)
        source = "FILE" if self.location is None else shell_path(self.location)
        return "\n".join(
            [
                f"Data      {printable(self.location or 'a synthetic temperature field')}",
                f"Array     {printable(self.path)}: "
                f"{printable(shape_text(spec.shape, spec.dims))}, "
                f"{dtype_text(spec.dtype)}",
                f"Read      all of {printable(along)} at one point",
                f"Plan      chunks from {old} to {new}",
                f"Rechunk   {size} copied and verified equal in {took}",
                f"Before    {format_seconds(self.before_seconds)} a read, measured",
                f"After     {format_seconds(self.after_seconds)} a read, measured: {change}",
                "",
                "The copy was temporary. To make one that stays:",
                f"  chunkwright rechunk {source} OUTPUT --read {shell_path(str(self.dim))}",
            ]
        )


def demonstrate(location: str | None, *, scratch: str | None) -> Demonstration:
    try:
        folder = tempfile.TemporaryDirectory(prefix="chunkwright-", dir=scratch)
    except OSError as error:
        raise file_error(error, f"make a folder in {scratch or tempfile.gettempdir()!r}") from None
    with folder:
        source = location or _write_field(os.path.join(folder.name, "maps.nc"))
        with closing(open_tree(source)) as tree:
            path = _largest(tree)
            spec = tree.spec(path)
            axis = _costliest_axis(spec)
            name = spec.dims[axis]
            dim = name if name and spec.dims.count(name) == 1 else axis
            suffix = {"zarr": ".zarr", "netc": ".nc", "hdf5": ".h5"}[tree.format[:4]]
            target = os.path.join(folder.name, f"series{suffix}")
            report = rechunk(
                source, target, reads=[{dim: -1}], arrays=[path], verify=True, progress=True
            )
            box = tuple(length if each == axis else 1 for each, length in enumerate(spec.shape))
            with closing(open_tree(target)) as copy:
                cases = [(open_access(each.backing(path)), box) for each in (tree, copy)]
                before, after = time_reads(cases, rounds=3, round_seconds=0.2)
    return Demonstration(location, path, spec, dim, report, before, after)


def _largest(tree: Tree) -> str:
    """The array whose chunks matter most: it stores values, and has several long axes."""
    worth = {}
    for path in (entry.path for entry in tree.walk() if entry.kind == "array"):
        spec = tree.spec(path)
        size = math.prod(spec.shape)
        if size > 1 and not (spec.elsewhere or spec.dtype.hasobject):
            found = tree.describe(path)
            series_nbytes = spec.shape[_costliest_axis(spec)] * spec.dtype.itemsize
            if found.route != "unreadable" and series_nbytes <= _MOST_READ_NBYTES:
                worth[path] = found.stored_nbytes > 0, sum(n > 1 for n in spec.shape) > 1, size
    if not worth:
        raise UnsupportedError(
            f"{tree.location!r} holds no array of numbers to time. Name another file, or none."
        )
    return max(worth, key=worth.__getitem__)


def _costliest_axis(spec: ArraySpec) -> int:
    """The axis along which one read crosses the most chunks; the first long one, on a tie."""
    chunks = spec.chunks or spec.shape
    crossings = [(-(-n // c), n > 1) for n, c in zip(spec.shape, chunks, strict=True)]
    return crossings.index(max(crossings))


def _write_field(location: str) -> str:
    """Write a synthetic field with one map to a chunk, as a model writes its output."""
    steps, rows, columns = _FIELD.values()
    lat, lon = np.linspace(-90, 90, rows), np.linspace(0, 360, columns, endpoint=False)
    climate = 250 + 45 * np.cos(np.radians(lat))[:, None] + 3 * np.sin(np.radians(lon))
    random = np.random.default_rng(0)
    with open_file(location, "w", durable=False) as file:
        file.attrs["title"] = "A synthetic field"
        for name, values in {"time": np.arange(steps), "lat": lat, "lon": lon}.items():
            file.create_array(name, values, dims=name)
        t2m = file.create_array(
            "t2m",
            shape=(steps, rows, columns),
            dtype="f4",
            dims=tuple(_FIELD),
            chunks=(1, -1, -1),
            compression="gzip",
        )
        for day in range(steps):
            season = lat[:, None] / 9 * math.sin(2 * math.pi * day / 365)
            noise = random.normal(0, 0.3, climate.shape)
            t2m[day] = np.round((climate + season + noise) * 128) / 128
    return location
