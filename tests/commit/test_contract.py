"""What every format's `Transaction` does alike."""

from contextlib import closing

import pytest

import chunkwright as cw
from chunkwright.errors import ClosedError, ReadOnlyError
from chunkwright.formats.opening import open_tree
from chunkwright.model.transaction import Participant


@pytest.fixture(params=["a.h5", "a.nc", "a.zarr", "a.zarr/inner"])
def location(request, tmp_path):
    if "/" in request.param:
        cw.open(tmp_path / "a.zarr", "w", durable=False).close()
        return str(tmp_path / f"{request.param}.zarr")
    return str(tmp_path / request.param)


@pytest.fixture(params=["w", "r+"])
def tree(request, location):
    if request.param == "r+":
        cw.open(location, "w", durable=False).close()
    with closing(open_tree(location, request.param, durable=False)) as tree:
        yield tree


def stored_groups(location):
    with cw.open(location) as file:
        return sorted(file)


def test_one_transaction_serves_a_tree_through_commits_and_rollbacks(tree):
    transaction = tree.transaction
    for name, end in zip("abcd", [transaction.rollback, transaction.commit] * 2, strict=True):
        tree.create_group(f"/{name}")
        end()
    assert tree.transaction is transaction
    assert tree.children("/") == stored_groups(tree.location) == ["b", "d"]


@pytest.mark.parametrize("commit", [True, False])
def test_closing_ends_the_transaction_one_way_and_for_good(tree, commit):
    tree.transaction.commit()
    tree.create_group("/a")
    tree.close(commit=commit)
    tree.close(commit=True)
    assert stored_groups(tree.location) == ["a"] * commit
    for end in tree.transaction.commit, tree.transaction.rollback:
        with pytest.raises(ClosedError):
            end()
    cw.open(tree.location, "r+").close()  # The lock is free.


def test_a_participant_that_fails_prevents_the_commit_and_not_the_closing(tree):
    class Failing(Participant):
        def before_commit(self):
            raise RuntimeError

    tree.transaction.commit()
    tree.transaction.enlist(Failing())
    tree.create_group("/a")
    with pytest.raises(RuntimeError):
        tree.close(commit=True)
    assert tree.transaction.closed
    assert stored_groups(tree.location) == []


def test_a_tree_that_is_only_read_has_no_transaction(location):
    cw.open(location, "w", durable=False).close()
    with closing(open_tree(location)) as tree:
        assert not tree.writable
        with pytest.raises(ReadOnlyError, match=r"mode 'r\+'"):
            tree.transaction.commit()
