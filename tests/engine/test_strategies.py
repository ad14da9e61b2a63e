"""Every strategy gives what a plain copy gives."""

import math
from contextlib import closing
from dataclasses import replace

import h5py
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.strategies import assert_same, chunkings, numbered, shapes

from chunkwright.engine.routes import open_access
from chunkwright.engine.transfer import Transfer
from chunkwright.errors import BudgetError
from chunkwright.formats.opening import open_tree
from chunkwright.model.grid import Grid
from chunkwright.planning.footprint import Endpoint
from chunkwright.planning.strategy import TransferProblem, _working, choose_strategy, strategies


@settings(max_examples=120)
@given(data=st.data())
def test_every_strategy_gives_a_plain_copy(tmp_path, data):
    shape = data.draw(shapes(max_dims=3, max_side=13))
    old = data.draw(chunkings(shape))
    new = data.draw(st.just(old) | chunkings(shape) | chunkings(shape))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset(
            "a", shape, "i4", chunks=old, compression="gzip", shuffle=True, fillvalue=-1
        )
        regions = list(dataset.iter_chunks())
        written = data.draw(st.just(regions) | st.lists(st.sampled_from(regions), min_size=1))
        for region in written:
            dataset[region] = numbered(shape)[region]
        expected = dataset[...]
    fill, room = data.draw(st.sampled_from([-1, -1, 0])), data.draw(st.integers(0, 300))

    with closing(open_tree(str(tmp_path / "a.h5"))) as source:
        target = open_tree(str(tmp_path / "b.h5"), "w", durable=False)
        spec = replace(source.spec("/a"), chunks=new, fill_value=fill)

        def transfer(name):
            target.create_array(name, spec)
            return Transfer(open_access(source.backing("/a")), open_access(target.backing(name)))

        job = transfer("/probe").job(spillable=True)
        memory = _working(job, 2) + 4 * (math.prod(new) + room)
        found = strategies(job, memory, 2)
        assert found and (found[0].kind == "copy") == (old == new and fill == -1)
        if found[0].kind != "copy":
            found.append(replace(min(found, key=lambda each: each.passes), overlapped=True))
        for number, strategy in enumerate(found):
            done = []
            transfer(f"/{number}").run(strategy, str(tmp_path), done.append)
            assert strategy.memory_nbytes <= memory and sum(done) == pytest.approx(1)
        target.close(commit=True)

    with h5py.File(tmp_path / "b.h5") as file:
        for number in range(len(found)):
            copy = file[str(number)]
            assert_same(copy[...], expected)
            needed = sum((expected[region] != -1).any() for region in copy.iter_chunks())
            assert fill != -1 or copy.id.get_num_chunks() == needed


def job_for(shape, old, new, **options):
    sides = Endpoint(old, 4, 1.5e9), Endpoint(new, 4, 2e8)
    return TransferProblem("'/a'", shape, *sides, **{"stored": Grid(shape, old).count, **options})


@given(data=st.data())
def test_predicted_decodes_are_those_that_the_blocks_cause(data):
    shape = data.draw(shapes(max_dims=3, max_side=20))
    job = job_for(shape, data.draw(chunkings(shape)), data.draw(chunkings(shape)), spillable=False)
    floor = _working(job, 1) + job.target.chunk_nbytes
    strategy = choose_strategy(job, floor + data.draw(st.integers(0, 2000)), 1)
    source = Grid(shape, job.source.chunks)
    decodes = sum(len(source.touched(box)) for box in Grid(shape, strategy.block).pieces())
    assert decodes == pytest.approx(strategy.decodes * source.count)


@pytest.mark.parametrize(
    ("steps", "memory", "kind"),
    [
        (1460, 10**9, "one pass"),
        (1460, 250 * 10**6, "re-read"),
        (1460, 100 * 10**6, "two passes"),
        (14600, 250 * 10**6, "two passes"),
    ],
)
def test_the_cheapest_way_changes_with_the_budget(steps, memory, kind):
    job = job_for((steps, 180, 360), (1, 180, 360), (steps, 10, 10))
    assert choose_strategy(job, memory, 2).kind == kind


def test_a_sparse_array_is_not_swept_in_large_blocks():
    job = job_for((2**24, 2**24), (500, 500), (333, 777), stored=10)
    assert math.prod(choose_strategy(job, 10**10, 2).block) * 4 < 2**24


def test_the_budget_that_the_error_asks_for_is_enough():
    job = job_for((1460, 180, 360), (1, 180, 360), (1460, 90, 90))
    with pytest.raises(BudgetError, match=r"'/a' within memory=50 MB") as caught:
        choose_strategy(job, 50 * 10**6, 2, held_nbytes=40 * 10**6)
    asked = int(str(caught.value).split("Raise memory to ")[1].split("MB")[0]) * 10**6
    assert (
        choose_strategy(job, asked, 2, held_nbytes=40 * 10**6).memory_nbytes <= asked - 40 * 10**6
    )


def test_large_chunks_need_no_more_memory_on_object_storage_than_on_disk():
    job = job_for((1460, 720, 1440), (1, 720, 1440), (1460, 130, 130))
    remote = replace(job, target=replace(job.target, remote=True))
    assert _working(remote, 1) == _working(job, 1)


def test_longer_batches_are_taken_only_from_memory_that_the_block_leaves():
    job = job_for((4000, 100, 100), (1, 100, 100), (4000, 8, 8))
    ample = choose_strategy(job, 10**9, 2)
    tight = choose_strategy(job, ample.memory_nbytes - 1, 2)
    assert ample.roomy and not tight.roomy and tight.block == ample.block
    assert tight.memory_nbytes == _working(job, 2) + job.nbytes < ample.memory_nbytes


def test_a_second_block_is_taken_for_a_long_or_remote_copy_that_has_the_room():
    long, short = (
        job_for((steps, 100, 100), (1, 100, 100), (2, 100, 100), may_overlap=True)
        for steps in (40_000, 4000)
    )
    alone = choose_strategy(replace(long, may_overlap=False), 10**9, 2)
    both = choose_strategy(long, 10**9, 2)
    assert both.overlapped and not alone.overlapped
    assert both.memory_nbytes == alone.memory_nbytes + long.nbytes_of(both.block)
    assert not choose_strategy(long, alone.memory_nbytes, 2).overlapped
    assert not choose_strategy(long, 10**9, 1).overlapped
    assert not choose_strategy(short, 10**9, 2).overlapped
    remote = replace(short, source=replace(short.source, remote=True))
    assert choose_strategy(remote, 10**9, 2).overlapped


def test_blocks_grow_with_the_threads_that_share_them():
    job = job_for((40_000, 100, 100), (1, 100, 100), (2, 100, 100))
    few, many = (choose_strategy(job, 10**10, threads).block[0] for threads in (2, 16))
    assert many >= 4 * few
