"""Restart a HOOMD-blue run from a checkpoint that is older than the end of its log."""

import hoomd
import numpy as np

import chunkwright as cw
from chunkwright.integrations.hoomd import HDF5Log


def prepare(simulation, mode):
    force = hoomd.md.pair.LJ(hoomd.md.nlist.Cell(buffer=0.3), default_r_cut=2.5)
    force.params["A", "A"] = {"epsilon": 1, "sigma": 1}
    bath = hoomd.md.methods.Langevin(hoomd.filter.All(), kT=1.0)
    simulation.operations.integrator = hoomd.md.Integrator(0.005, methods=[bath], forces=[force])
    logger = hoomd.logging.Logger(HDF5Log.accepted_categories)
    logger.add(simulation, quantities=["timestep"])
    logger.add(force, quantities=["energy", "forces"])
    writer = HDF5Log(trigger=10, filename="fluid.h5", logger=logger, mode=mode)
    simulation.operations.writers.append(writer)
    simulation.run(0)  # This attaches the writer.
    return writer


# The first job saves a checkpoint at step 500, and runs out of time at step 800.
snapshot = hoomd.Snapshot()
snapshot.configuration.box = [6, 6, 6, 0, 0, 0]
snapshot.particles.N, snapshot.particles.types = 64, ["A"]
snapshot.particles.position[:] = (np.indices((4, 4, 4)).reshape(3, -1).T - 1.5) * 1.3
simulation = hoomd.Simulation(hoomd.device.CPU(), seed=1)
simulation.create_state_from_snapshot(snapshot)
writer = prepare(simulation, "w")
simulation.run(500)
writer.flush()  # The log must never be behind a checkpoint.
hoomd.write.GSD.write(simulation.state, "checkpoint.gsd", mode="wb")
simulation.run(300)
simulation.operations.writers.clear()

# The next job drops the frames that came after the checkpoint, and carries on.
simulation = hoomd.Simulation(hoomd.device.CPU(), seed=1)
simulation.create_state_from_gsd("checkpoint.gsd")
writer = prepare(simulation, "a")
with cw.read_log("fluid.h5") as log:
    kept = np.count_nonzero(log["Simulation/timestep"][:] <= simulation.timestep)
print(f"keeping {kept} of {writer.frames} frames")
writer.truncate(kept)
simulation.run(500)
writer.flush()
print(f"{writer.frames} frames up to step {simulation.timestep}")
