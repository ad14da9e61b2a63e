"""Any sequence of writes, resizes, commits, rollbacks, crashes and reopenings, against NumPy."""

import copy
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.crashes import Disk, Killed, die

import chunkwright as cw

FILL = -1
names = st.sampled_from("abc")
shapes = st.tuples(st.integers(0, 9), st.integers(1, 7))
seeds = st.integers(0, 1000)
has_arrays = precondition(lambda self: self.pending)


def contents(group):
    return {name: (group[name][...].tolist(), int(group[name].attrs["note"])) for name in group}


def modelled(arrays):
    return {name: (values.tolist(), note) for name, (values, note) in arrays.items()}


class Transactions(RuleBasedStateMachine):
    def __init__(self, suffix):
        super().__init__()
        self.stack = ExitStack()
        self.folder = Path(tempfile.mkdtemp())
        self.stack.callback(shutil.rmtree, self.folder)
        self.disk = self.stack.enter_context(Disk())
        self.path = self.folder / f"a{suffix}"
        self.pending, self.committed = {}, {}
        cw.open(self.path, "x").close()
        self.reader = self.stack.enter_context(cw.open(self.path))
        self.open()
        self.stack.callback(lambda: self.file.close())

    def open(self):
        self.file = cw.open(self.path, "a")
        self.arrays = {}
        self.pending = copy.deepcopy(self.committed)

    def pick(self, seed):
        """Handles are kept, since they must outlive commits and rollbacks."""
        name = sorted(self.pending)[seed % len(self.pending)]
        return name, self.arrays.setdefault(name, self.file[name])

    @initialize()
    def start(self):
        self.create("a", (6, 5), (2, 2), "gzip", 0)
        self.commit()

    @rule(
        name=names,
        shape=shapes,
        chunks=st.tuples(st.integers(1, 4), st.integers(1, 4)),
        compression=st.sampled_from([None, "gzip"]),
        seed=seeds,
    )
    def create(self, name, shape, chunks, compression, seed):
        if name in self.pending:
            del self.file[name]
        values = np.random.default_rng(seed).integers(0, 100, shape)
        options = {"compression": compression, "fill_value": FILL, "maxshape": (None, None)}
        self.file.create_array(name, data=values, chunks=chunks, attrs={"note": 0}, **options)
        self.pending[name] = (values, 0)

    @has_arrays
    @rule(seed=seeds, key=st.tuples(st.slices(9), st.slices(7)))
    def write(self, seed, key):
        name, array = self.pick(seed)
        model = self.pending[name][0]
        values = np.random.default_rng(seed).integers(0, 2 ** (seed % 60 + 1), model[key].shape)
        array[key] = model[key] = values

    @has_arrays
    @rule(seed=seeds, shape=shapes)
    def resize(self, seed, shape):
        name, array = self.pick(seed)
        array.resize(shape)
        (old, note), new = self.pending[name], np.full(shape, FILL)
        kept = tuple(slice(min(pair)) for pair in zip(shape, old.shape, strict=True))
        new[kept] = old[kept]
        self.pending[name] = (new, note)

    @has_arrays
    @rule(seed=seeds)
    def annotate_or_delete(self, seed):
        name, array = self.pick(seed)
        if seed % 4 == 3:
            del self.file[name], self.pending[name]
        else:
            array.attrs["note"] = seed
            self.pending[name] = (self.pending[name][0], seed)

    @rule()
    def commit(self):
        self.file.commit()
        self.committed = copy.deepcopy(self.pending)

    @rule()
    def rollback(self):
        self.file.rollback()
        self.pending = copy.deepcopy(self.committed)

    @rule()
    def reopen(self):
        self.file.close()
        self.committed = self.pending
        if self.path.is_dir():
            assert contents(zarr.open_group(self.path, mode="r")) == modelled(self.committed)
        else:
            with h5py.File(self.path) as stock:
                assert contents(stock) == modelled(self.committed)
        self.open()

    @rule(after=st.integers(0, 30), seed=seeds)
    def crash_in_a_commit(self, after, seed):
        if self.pending:
            self.write(seed, (slice(None), slice(None)))
        allowed = [self.committed, self.pending]
        with self.disk.failing(after, die), suppress(Killed), self.file:
            self.file.commit()
            allowed = [self.pending]
            raise Killed
        found = contents(self.reader)
        self.committed = allowed[[modelled(each) for each in allowed].index(found)]
        self.open()

    @rule()
    def look_from_outside(self):
        assert contents(self.reader) == modelled(self.committed)

    @invariant()
    def the_handle_reads_its_own_writes(self):
        assert contents(self.file) == modelled(self.pending)

    def teardown(self):
        self.stack.close()


@pytest.mark.parametrize("suffix", [".h5", ".zarr"])
def test_transactions_agree_with_a_numpy_model(suffix):
    budget = settings(max_examples=20, stateful_step_count=25)
    run_state_machine_as_test(lambda: Transactions(suffix), settings=budget)
