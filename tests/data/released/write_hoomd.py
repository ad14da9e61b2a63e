"""Write hoomd.tar.xz. It runs only with commit b67518a and HOOMD-blue; see README.md."""

import tarfile
import tempfile
from pathlib import Path

import hoomd

from chunkwright.integrations.hoomd import HDF5Log

simulation = hoomd.util.make_example_simulation()
logger = hoomd.logging.Logger(categories=["scalar"])
logger.add(simulation, quantities=["timestep"])
logger["square"] = (lambda: simulation.timestep**2, "scalar")
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "hoomd.h5")
    writer = HDF5Log(1, path, logger, mode="w")
    simulation.operations.writers.append(writer)
    simulation.run(5)
    simulation.operations.writers.remove(writer)
    with tarfile.open(Path(__file__).with_name("hoomd.tar.xz"), "w:xz") as archive:
        archive.add(path, path.name)
