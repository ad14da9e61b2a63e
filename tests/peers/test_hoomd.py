"""Our HDF5Log in real simulations, beside HOOMD-blue's own."""

import copy
import pickle
import random
import time
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from support.commits import running
from support.examples import example_output
from support.logs import stock

import chunkwright as cw

hoomd = pytest.importorskip("hoomd")

from chunkwright.integrations.hoomd import HDF5Log  # noqa: E402

THEIRS = hoomd.write.HDF5Log


def molecular_dynamics():
    simulation = hoomd.Simulation(hoomd.device.CPU(), seed=1)
    snapshot = hoomd.Snapshot()
    snapshot.configuration.box = [6, 6, 6, 0, 0, 0]
    snapshot.particles.N, snapshot.particles.types = 27, ["A"]
    snapshot.particles.position[:] = (np.indices((3, 3, 3)).reshape(3, -1).T - 1) * 1.3
    simulation.create_state_from_snapshot(snapshot)
    force = hoomd.md.pair.LJ(hoomd.md.nlist.Cell(0.2), default_r_cut=2.5)
    force.params["A", "A"] = {"epsilon": 1, "sigma": 1}
    method = hoomd.md.methods.ConstantVolume(hoomd.filter.All())
    simulation.operations.integrator = hoomd.md.Integrator(0.002, methods=[method], forces=[force])
    thermo = hoomd.md.compute.ThermodynamicQuantities(hoomd.filter.All())
    simulation.operations.computes.append(thermo)
    logger = hoomd.logging.Logger(HDF5Log.accepted_categories)
    logger.add(simulation, quantities=["timestep"])
    logger += [thermo, force]
    logger["user", "flag"] = (lambda: simulation.timestep % 4 == 0, "scalar")
    return simulation, logger


def run(simulation, steps, *writers):
    simulation.operations.writers.extend(writers)
    simulation.run(steps)
    simulation.operations.writers.clear()


def layout(path):
    found = {}

    def note(name, node):
        found[name] = {key: (value.dtype, value.tolist()) for key, value in node.attrs.items()}
        if isinstance(node, h5py.Dataset):
            facts = "shape", "dtype", "chunks", "maxshape", "compression", "fillvalue"
            found[name] = found[name], [getattr(node, each) for each in facts], node[...].tobytes()

    with h5py.File(path) as file:
        file.visititems(note)
    return found


def test_both_writers_make_the_same_file(tmp_path):
    simulation, logger = molecular_dynamics()
    run(simulation, 1200, HDF5Log(2, tmp_path / "a", logger), THEIRS(2, tmp_path / "b", logger))
    assert layout(tmp_path / "a") == layout(tmp_path / "b")
    assert cw.read_log(tmp_path / "a")["md/pair/LJ/virials"].shape == (600, 27, 6)


def test_each_appends_to_the_others_files(tmp_path):
    simulation, logger = molecular_dynamics()
    for one, other in ((HDF5Log, THEIRS), (THEIRS, HDF5Log)) * 2:
        kinds = {"a": one, "b": other, "c": THEIRS}
        run(simulation, 15, *(kind(1, tmp_path / name, logger) for name, kind in kinds.items()))
    assert layout(tmp_path / "a") == layout(tmp_path / "b") == layout(tmp_path / "c")
    assert cw.read_log(tmp_path / "a")["Simulation/timestep"][:].tolist() == list(range(1, 61))


def test_alone_it_asks_for_pressure_and_virials(tmp_path):
    simulation, logger = molecular_dynamics()
    writer = HDF5Log(3, str(tmp_path / "a.h5"), logger)
    simulation.operations += writer
    simulation.run(10)
    writer.flush()
    found = stock(tmp_path / "a.h5", "hoomd-data")[1]
    simulation.operations -= writer
    assert np.isfinite(found["md/compute/ThermodynamicQuantities/pressure"]).sum() == 3
    assert found["md/pair/LJ/virials"].any()
    assert set(writer.flags) == set(THEIRS.flags)


def test_attributes_and_refusals(tmp_path):
    assert HDF5Log.accepted_categories == THEIRS.accepted_categories
    logger = hoomd.logging.Logger(["scalar"])
    writer = HDF5Log(trigger=5, filename=tmp_path / "a", logger=logger, mode="w-")
    assert (writer.filename, writer.logger, writer.mode) == (tmp_path / "a", logger, "w-")
    assert writer.trigger == hoomd.trigger.Periodic(5)
    assert isinstance(writer, hoomd.operation.Writer)
    assert not any(hasattr(writer, name) for name in ("action", "attach", "detach"))
    writer.flush()
    with pytest.raises(ValueError, match="read-only"):
        writer.filename = "b"
    with pytest.raises(ValueError, match="accepted_categories"):
        HDF5Log(1, tmp_path / "a", hoomd.logging.Logger())
    with pytest.raises(FileNotFoundError):
        run(hoomd.util.make_example_simulation(), 1, HDF5Log(1, tmp_path / "a", logger, "r+"))
    assert not list(tmp_path.iterdir())


def test_pickling_attached_or_not(tmp_path):
    simulation, logger = hoomd.util.make_example_simulation(), hoomd.logging.Logger(["scalar"])
    logger["one"] = (int, "scalar")
    writer = HDF5Log(1, tmp_path / "a", logger, "w")
    copies = [pickle.loads(pickle.dumps(writer)), copy.deepcopy(writer)]
    simulation.operations.writers.append(writer)
    simulation.run(2)
    twin = pickle.loads(pickle.dumps(writer))
    for each in (*copies, twin):
        for name in ("trigger", "filename", "logger", "mode", "_action"):
            assert getattr(each, name) == getattr(writer, name)
    simulation.operations.writers.clear()
    run(simulation, 3, twin)
    assert cw.read_log(tmp_path / "a").frames == 5


def test_other_ranks_gather_values_but_touch_no_file(tmp_path):
    """The CPU build has no MPI, so the rank is made up."""
    calls, logger = [], hoomd.logging.Logger(["scalar"])
    logger["calls"] = (lambda: calls.append(1), "scalar")
    action = HDF5Log(1, tmp_path / "a", logger)._action
    action.attach(SimpleNamespace(device=SimpleNamespace(communicator=SimpleNamespace(rank=1))))
    action.act(0)
    action.flush()
    action.detach()
    assert (calls, list(tmp_path.iterdir())) == ([1], [])


def test_a_killed_simulation_can_be_read_and_carried_on(tmp_path):
    path, chance = tmp_path / "a.h5", random.Random(0)

    def simulate(tell):
        simulation, logger = molecular_dynamics()
        writer = HDF5Log(1, path, logger, commit_seconds=0.01)
        simulation.operations.writers.append(writer)
        while True:
            simulation.run(50)
            writer.flush()
            tell(simulation.timestep)

    count = 0
    for _ in range(8):
        with running(simulate) as child:
            first = child.hear()
            time.sleep(chance.uniform(0, 0.1))
            flushed = max(child.kill()[1], default=first)
        with cw.read_log(path) as found:
            steps = found["Simulation/timestep"][count:].tolist()
        assert steps == list(range(1, max(len(steps), flushed) + 1))
        count += len(steps)
        cw.Log(path, group="hoomd-data").close()  # The kill may have struck within a commit.
        assert {len(each) for each in stock(path, "hoomd-data")[1].values()} == {count}
    simulation, logger = molecular_dynamics()
    run(simulation, 2, THEIRS(1, path, logger))
    assert cw.read_log(path).frames == count + 2


@pytest.mark.parametrize(
    ("trigger", "committed"),
    [
        (hoomd.trigger.Before(10), 9),
        (hoomd.trigger.On(7), 1),
        (hoomd.trigger.And([hoomd.trigger.Periodic(20), hoomd.trigger.Before(70)]), 3),
        (hoomd.trigger.Periodic(20), 1),
        (hoomd.trigger.Or([hoomd.trigger.Periodic(2), hoomd.trigger.Periodic(3)]), 1),
    ],
)
def test_it_commits_before_a_pause_and_not_while_frames_keep_coming(tmp_path, trigger, committed):
    """No timer could: a run does not let go of the interpreter's lock."""
    simulation, logger = molecular_dynamics()
    writer = HDF5Log(1, tmp_path / "a", logger, commit_seconds=3600)
    simulation.operations.writers.append(writer)
    simulation.run(0)
    writer.trigger = trigger
    simulation.run(100)
    assert cw.read_log(tmp_path / "a").frames == committed
    simulation.operations.writers.clear()


def test_the_example(tmp_path):
    assert example_output("hoomd_log.py", tmp_path).startswith("100 frames")


def test_the_restart_example(tmp_path):
    assert example_output("hoomd_restart.py", tmp_path).startswith("keeping 50 of 80 frames")
    attrs, arrays = stock(tmp_path / "fluid.h5", "hoomd-data")
    assert arrays["Simulation/timestep"].tolist() == list(range(10, 1001, 10))
    assert {len(each) for each in arrays.values()} == {attrs["frames"]} == {100}


@pytest.mark.parametrize("kept", [0, 2])
def test_hoomds_own_writer_carries_on_after_a_truncation(tmp_path, kept):
    trial = Trial(tmp_path / "a.h5").log(1.0, 2.0, 3.0)
    trial.writer.truncate(kept)
    trial.simulation.operations.writers.clear()
    with pytest.raises(cw.Error, match="not attached"):
        trial.writer.truncate(0)
    run(trial.simulation, 1, THEIRS(1, trial.path, trial.logger))
    assert stock(trial.path, "hoomd-data")[1]["user/v"].tolist() == [*[1, 2][:kept], 3]


# The faults of HOOMD's own writer, one by one.


class Trial:
    """A simulation that logs the timestep, and a value that the test chooses."""

    def __init__(self, path, category="scalar", mode="a"):
        self.path, self.simulation = path, hoomd.util.make_example_simulation()
        self.logger = hoomd.logging.Logger(HDF5Log.accepted_categories)
        self.logger.add(self.simulation, quantities=["timestep"])
        self.logger["user", "v"] = (lambda: self.value, category)
        self.writer = HDF5Log(1, path, self.logger, mode)
        self.simulation.operations.writers.append(self.writer)

    def log(self, *values):
        for self.value in values:
            self.simulation.run(1)
        return self

    def column(self):
        self.simulation.operations.writers.clear()
        attrs, arrays = stock(self.path, "hoomd-data")
        assert {len(each) for each in arrays.values()} == {attrs["frames"]}
        return cw.read_log(self.path)["user/v"]


@pytest.mark.parametrize("value", [np.float32(2.75), True, np.complex64(1 + 2j)], ids=repr)
def test_scalars_keep_their_types(tmp_path, value):
    column = Trial(tmp_path / "a").log(value).column()
    np.testing.assert_array_equal(column[:], np.array([value]), strict=True)


def test_a_scalar_that_starts_as_none(tmp_path):
    np.testing.assert_array_equal(Trial(tmp_path / "a").log(None, 2.75).column(), [np.nan, 2.75])


@pytest.mark.parametrize(
    ("category", "values"), [("scalar", [0, 2.75]), ("sequence", [[0], [2.75]])]
)
def test_zero_and_then_a_fraction(tmp_path, category, values):
    assert Trial(tmp_path / "a", category).log(*values).column()[:].tolist() == values


def test_none_in_the_middle_and_at_the_end(tmp_path):
    trial = Trial(tmp_path / "a").log(0, None, 0, None)
    assert list(trial.column()) == [0, None, 0, None]
    trial.value = 0
    run(trial.simulation, 1, THEIRS(1, trial.path, trial.logger))
    assert list(cw.read_log(trial.path)["user/v"]) == [0, None, 0, None, 0]


def test_an_array_that_starts_as_none(tmp_path):
    column = Trial(tmp_path / "a", "particle").log(None, np.ones((2, 3))).column()
    np.testing.assert_array_equal(column[:, 1, 2], [np.nan, 1])


def test_an_array_of_no_size(tmp_path):
    assert Trial(tmp_path / "a", "bond").log(*np.ones((2, 0, 3))).column().shape == (2, 0, 3)


@pytest.mark.parametrize("value", [1 + 2j, 2**63 + 1])
def test_python_complex_and_large_integers(tmp_path, value):
    assert Trial(tmp_path / "a").log(value, value).column()[:].tolist() == [value] * 2


@pytest.mark.parametrize("bad", [[1, 2, 3], [1]], ids=["longer", "shrunk to 1"])
def test_an_array_that_changes_length(tmp_path, bad):
    trial = Trial(tmp_path / "a", "sequence").log([1, 2])
    with pytest.raises(ValueError, match="user/v"):
        trial.log(bad)
    assert trial.log([3, 4]).column()[:].tolist() == [[1, 2], [3, 4]]


def test_a_quantity_added_or_removed(tmp_path):
    trial = Trial(tmp_path / "a").log(1)
    trial.logger["user", "extra"] = (int, "scalar")
    with pytest.raises(RuntimeError, match="user/extra"):
        trial.log(2)
    del trial.logger["user", "extra"]
    trial.log(3)
    del trial.logger["user", "v"]
    with pytest.raises(RuntimeError, match="user/v"):
        trial.log(4)
    assert trial.column()[:].tolist() == [1, 3]


@pytest.mark.parametrize("mode", ["w", "x"])
def test_attaching_again_erases_nothing(tmp_path, mode):
    trial = Trial(tmp_path / "a", mode=mode).log(1, 2)
    trial.simulation.operations.writers.remove(trial.writer)
    trial.simulation.operations.writers.append(trial.writer)
    assert trial.log(3).column()[:].tolist() == [1, 2, 3]


def test_writing_before_attaching_is_not_silent(tmp_path):
    writer = HDF5Log(1, tmp_path / "a", hoomd.logging.Logger(["scalar"]))
    assert not hasattr(writer, "write")
    with pytest.raises(ValueError, match="not attached"):
        writer.act(0)


def test_what_a_failed_first_frame_of_hoomds_left_is_cleared(tmp_path):
    trial = Trial(tmp_path / "a")
    trial.simulation.operations.writers.clear()
    trial.value = 1j
    with pytest.raises(TypeError):
        run(trial.simulation, 1, THEIRS(1, trial.path, trial.logger))
    trial.simulation.operations.writers.clear()
    trial.simulation.operations.writers.append(trial.writer)
    assert trial.log(1j).column()[:].tolist() == [1j]
