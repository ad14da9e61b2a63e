"""An upload that a release left unfinished is finished, or cleared, by today's code."""

import pytest
import zarr
from numpy.testing import assert_array_equal
from support.command import run
from support.released import NEW, OLD, RECHUNK, unpack

import chunkwright as cw

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def upload(state, s3, folder):
    top, client = unpack("s3_uploads", folder) / state, s3.client()
    for path in top.rglob("*"):
        if path.is_file():
            client.put(str(path.relative_to(top)), path.read_bytes())


def assert_finished(s3):
    store = zarr.storage.ObjectStore(s3.client(), read_only=True)
    assert_array_equal(zarr.open_group(store, mode="r")["v"][...], NEW)
    assert not [key for key in s3.listing() if key.startswith(".chunkwright")]


@pytest.mark.parametrize("state", ["direct", "aside", "replacing"])
def test_the_job_can_be_run_again(state, s3, tmp_path):
    upload(state, s3, tmp_path)
    cw.rechunk(tmp_path / "source.nc", s3.url, overwrite=True, **RECHUNK)
    assert_finished(s3)


@pytest.mark.parametrize(("state", "values"), [("aside", OLD), ("replacing", NEW)])
def test_a_store_that_was_being_replaced_reads_whole(state, values, s3, tmp_path):
    upload(state, s3, tmp_path)
    with cw.open(s3.url) as file:
        assert_array_equal(file["v"][...], values)


def test_recover_finishes_a_replacement(s3, tmp_path):
    upload("replacing", s3, tmp_path)
    run("recover", s3.url)
    assert_finished(s3)
