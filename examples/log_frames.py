"""Log a random walk. Kill it at any moment and run it again: it carries on from its last commit."""

import numpy as np

import chunkwright as cw

random = np.random.default_rng()

with cw.Log("walk.h5") as log:
    position = np.zeros((100, 3))
    if len(log):
        with cw.read_log("walk.h5") as earlier:
            position = earlier["atoms/position"][-1]
    for step in range(len(log), len(log) + 5000):
        position += random.normal(size=position.shape)
        log.append({"step": step, "spread": position.std(), "atoms": {"position": position}})

with cw.read_log("walk.h5") as walk:
    print(f"{walk.frames} frames; the spread is now {walk['spread'][-1]:.1f}")
