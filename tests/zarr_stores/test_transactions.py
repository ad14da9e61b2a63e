"""Commits and rollbacks on a folder, and how new stores appear."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from support.zarr_trees import add, files_in, opened, read, spec_for, stock_array, write

from chunkwright.engine.routes import open_access
from chunkwright.errors import BusyError, ExistsError, ReadOnlyError, UnsupportedError
from chunkwright.formats.zarr.tree import open_zarr

VALUES = np.arange(1, 25, dtype="f4").reshape(6, 4)


@pytest.fixture(params=[2, 3])
def store(request, tmp_path):
    location = tmp_path / "caf\u00e9 [1].zarr"
    with opened(location, "x", zarr_format=request.param, durable=False) as tree:
        tree.create_group("/g")
        add(tree, "/g/a", VALUES, (2, 2), dims=("y", "x"), compression="zstd")
    return location


def test_a_writer_reads_its_own_changes_and_nobody_else_does(store):
    before = files_in(store)
    with opened(store, "r+") as tree, opened(store) as reader:
        write(tree, "/g/a", -VALUES)
        add(tree, "/new", VALUES, (3, 3))
        assert (read(tree, "/g/a") == -VALUES).all()
        assert (tree.children("/"), len(tree.backing("/new").stored())) == (["g", "new"], 4)
        reader.refresh()
        assert (read(reader, "/g/a") == VALUES).all()
        assert (stock_array(store, "g/a")[...] == VALUES).all()
        tree.delete("/g")
        assert (tree.children("/"), tree.kind("/g/a")) == (["new"], None)
        tree.transaction.rollback()
        assert (read(tree, "/g/a") == VALUES).all()
    assert files_in(store) == before


def test_a_reader_learns_of_every_commit_even_by_a_writer_that_has_gone(store):
    with opened(store) as reader:
        for length in range(7, 12):
            assert not reader.stale()
            with opened(store, "r+", durable=False) as tree:
                tree.resize("/g/a", (length, 4))
            assert reader.stale()
            reader.refresh()
            assert reader.spec("/g/a").shape == (length, 4)


def test_a_read_that_is_not_stale_afterwards_is_from_one_commit(store):
    def commit_often():
        with opened(store, "r+", durable=False) as tree:
            for number in range(1, 60):
                write(tree, "/g/a", VALUES * number)
                tree.transaction.commit()

    seen = set()
    with opened(store) as reader, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(commit_often)
        while 59 not in seen and (not writing.done() or writing.result() is None):
            reader.refresh()
            ratios = read(reader, "/g/a") / VALUES
            if not reader.stale():
                assert (ratios == ratios[0, 0]).all()
                seen.add(ratios[0, 0])


@pytest.mark.parametrize(("part", "mode"), [("", "r+"), ("", "a"), ("", "w"), ("g/a", "r+")])
def test_a_second_writer_is_refused_at_once(store, part, mode):
    with opened(store, "r+"), pytest.raises(BusyError, match="another writer"):
        open_zarr(str(store / part), mode)


def test_consolidated_metadata_follows_an_update_through_any_part_of_the_store(store):
    with opened(store / "g" / "a", "r+") as tree:
        tree.resize("/", (8, 4))
        tree.set_attr("/", "valid_range", np.array([0.5, np.inf], "f4"))
    array = zarr.open_group(store, mode="r", use_consolidated=True)["g/a"]
    assert (array.shape, array.attrs["valid_range"]) == ((8, 4), [0.5, np.inf])


def test_consolidated_metadata_follows_a_part_that_is_added_or_replaced(store):
    with opened(store) as tree:
        zarr_format = int(tree.format[-1])
    with (
        opened(store / "b", "x", zarr_format=zarr_format) as added,
        opened(store / "g" / "a", "w", zarr_format=zarr_format) as replaced,
    ):
        add(added, "/", VALUES, (6, 4))
        add(replaced, "/", -VALUES, (6, 1))
    group = zarr.open_group(store, mode="r", use_consolidated=True)
    assert (group["b"][...] == VALUES).all()
    assert (group["g/a"][...] == -VALUES).all()


def test_stale_consolidated_metadata_is_not_believed(store):
    stock_array(store, "g/a", "r+").append(VALUES)
    assert zarr.open_group(store, mode="r", use_consolidated=True)["g/a"].shape == (6, 4)
    with opened(store) as tree:
        assert (read(tree, "/g/a") == np.vstack([VALUES, VALUES])).all()


def test_a_new_store_appears_at_its_first_commit_and_goes_on_from_there(tmp_path):
    location = tmp_path / "new.zarr"
    tree = open_zarr(str(location), "a")
    add(tree, "/dropped", VALUES, (2, 2))
    tree.transaction.rollback()
    add(tree, "/a", VALUES, (2, 2))
    assert not location.exists()
    tree.transaction.commit()
    with pytest.raises(BusyError):
        open_zarr(str(location), "r+")
    write(tree, "/a", -VALUES)
    tree.close()
    assert (os.listdir(tmp_path), sorted(os.listdir(location))) == (
        ["new.zarr"],
        ["a", "zarr.json"],
    )
    assert (stock_array(location, "a")[...] == VALUES).all()


def test_an_interrupted_write_leaves_the_old_store_and_nothing_else(store):
    before = files_in(store.parent)
    with pytest.raises(KeyboardInterrupt), opened(store, "w") as tree:
        tree.create_array("/a", spec_for(VALUES, (3, 4)))
        write(tree, "/a", VALUES[:3])
        raise KeyboardInterrupt
    assert files_in(store.parent) == before


@pytest.mark.parametrize("mode", ["w", "x"])
def test_a_folder_that_is_no_store_is_never_replaced(tmp_path, mode):
    (tmp_path / "thesis.tex").write_text("three years")
    with pytest.raises(ExistsError, match="other than a Zarr store"):
        open_zarr(str(tmp_path), mode)
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_a_store_is_replaced_only_when_asked(store):
    with pytest.raises(ExistsError, match="--overwrite"):
        open_zarr(str(store), "x")
    with opened(store) as old, opened(store, "w") as tree:
        add(tree, "/", read(old, "/g/a") + 1, (6, 4))
    assert (stock_array(store)[...] == VALUES + 1).all()


def test_a_reader_cannot_write(store):
    with opened(store) as tree:
        with pytest.raises(ReadOnlyError):
            tree.set_attr("/", "a", 1)
        with pytest.raises(ReadOnlyError):
            write(tree, "/g/a", VALUES)


@pytest.mark.parametrize("options", [{}, {"shards": (6, 4)}, {"library": True}])
def test_another_process_can_fill_a_new_store_through_a_pickled_backing(tmp_path, options):
    script = (
        "import pickle, sys; from chunkwright.engine.routes import open_access\n"
        "backing, values = pickle.load(sys.stdin.buffer)\n"
        "access = open_access(backing); access.write_box((0, 0), values); access.flush()"
    )
    with opened(tmp_path / "a.zarr", "x") as tree:
        tree.create_array("/", spec_for(VALUES, (2, 2), shards=options.get("shards")))
        task = pickle.dumps((tree.backing("/", library="library" in options), VALUES))
        subprocess.run([sys.executable, "-c", script], input=task, check=True, cwd="/")
    assert (stock_array(tmp_path / "a.zarr")[...] == VALUES).all()


def test_uncommitted_changes_cannot_be_pickled_away(store):
    with opened(store, "r+") as tree:
        copy = open_access(pickle.loads(pickle.dumps(tree.backing("/g/a"))))
        assert (copy.read(...) == VALUES).all()
        write(tree, "/g/a", -VALUES)
        with pytest.raises(UnsupportedError, match="Commit them first"):
            pickle.dumps(tree.backing("/g/a"))


def test_a_resumable_store_keeps_its_chunks_and_notes(tmp_path):
    location = tmp_path / "a.zarr"
    with pytest.raises(KeyboardInterrupt), opened(location, "x", resumable=True) as tree:
        tree.create_array("/a", spec_for(VALUES, (3, 4)))
        write(tree, "/a", VALUES[:3])
        notes, folder = tree.notes
        notes.put(f"{folder}/done", [b"0"])
        raise KeyboardInterrupt
    assert not location.exists()
    with opened(location, "x", resumable=True) as tree:
        notes, folder = tree.notes
        assert list(notes.sizes(folder)) == [(f"{folder}/done", 1)]
        tree.create_array("/a", spec_for(VALUES, (3, 4)))
        assert tree.backing("/a").stored().tolist() == [[0, 0]]
        write(tree, "/a", VALUES[3:], (3, 0))
    assert (stock_array(location, "a")[...] == VALUES).all()
    assert sorted(os.listdir(location)) == ["a", "zarr.json"]


def test_a_forked_child_leaves_the_transaction_alone(store):
    with opened(store, "r+") as tree:
        write(tree, "/g/a", -VALUES)
        if (child := os.fork()) == 0:
            try:
                tree.close(commit=True)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert (stock_array(store, "g/a")[...] == VALUES).all()
    assert (stock_array(store, "g/a")[...] == -VALUES).all()
