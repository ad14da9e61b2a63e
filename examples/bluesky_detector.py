"""Count with a simulated camera, and read the run back from its documents alone."""

import numpy as np
from bluesky import RunEngine
from bluesky.plans import count

from chunkwright.integrations.bluesky import Detector, read_run

random = np.random.default_rng(0)


def expose():
    image = random.poisson(5, (240, 320)).astype("u2")
    return {"image": image, "total": image.sum()}


camera = Detector("camera", expose, "data", compression="gzip")
documents = []
RunEngine()(count([camera], num=5), lambda name, document: documents.append((name, document)))

primary = read_run(documents)["primary"]
print(f"images of shape {primary['camera-image'].shape}; totals {primary['camera-total'][:]}")
