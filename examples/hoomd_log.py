"""Log a Lennard-Jones fluid. Only the import differs from a script for HOOMD-blue's own writer."""

import hoomd
import numpy as np

import chunkwright as cw
from chunkwright.integrations.hoomd import HDF5Log

snapshot = hoomd.Snapshot()
snapshot.configuration.box = [6, 6, 6, 0, 0, 0]
snapshot.particles.N, snapshot.particles.types = 64, ["A"]
snapshot.particles.position[:] = (np.indices((4, 4, 4)).reshape(3, -1).T - 1.5) * 1.3

simulation = hoomd.Simulation(hoomd.device.CPU(), seed=1)
simulation.create_state_from_snapshot(snapshot)
force = hoomd.md.pair.LJ(hoomd.md.nlist.Cell(buffer=0.3), default_r_cut=2.5)
force.params["A", "A"] = {"epsilon": 1, "sigma": 1}
bath = hoomd.md.methods.Langevin(hoomd.filter.All(), kT=1.0)
simulation.operations.integrator = hoomd.md.Integrator(0.005, methods=[bath], forces=[force])

logger = hoomd.logging.Logger(HDF5Log.accepted_categories)
logger.add(simulation, quantities=["timestep"])
logger.add(force, quantities=["energy", "forces"])
writer = HDF5Log(trigger=10, filename="fluid.h5", logger=logger, mode="w")
simulation.operations.writers.append(writer)
simulation.run(1000)
writer.flush()

with cw.read_log("fluid.h5") as log:
    print(f"{log.frames} frames; the mean energy is {log['md/pair/LJ/energy'][:].mean():.1f}")
