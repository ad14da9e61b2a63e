"""Coalesced reads give what one read for each chunk would, in few requests."""

import io

import numpy as np
import pytest
import zarr
from support.zarr_trees import opened

import chunkwright as cw
from chunkwright.model.chunk_map import ChunkIndex, ChunkMap
from chunkwright.model.grid import Box
from chunkwright.storage.file import FileObject
from chunkwright.storage.folder import Folder
from chunkwright.storage.ranges import read_chunks


class Watched(FileObject):
    def __init__(self, data, remote=False):
        super().__init__(io.BytesIO(data), "watched")
        self.data, self.remote, self.asked = data, remote, []

    def read(self, offset, nbytes):
        self.asked.append((offset, nbytes))
        return super().read(offset, nbytes)


def requests_for(ranges, remote=False):
    source = Watched(bytes(2**23), remote)
    read_chunks(ChunkMap([source], np.zeros(len(ranges), int), np.array(ranges)))
    return source.asked


def test_chunks_that_overlap_repeat_or_are_absent_come_as_if_read_alone():
    random = np.random.default_rng(0)
    sources = [Watched(random.bytes(200_000)) for _ in range(3)]
    for _ in range(300):
        count, longest = random.integers(0, 20), random.choice([3, 2000, 50_000])
        owners, masks = random.integers(0, 3, (2, count))
        ranges = np.stack(
            [random.integers(0, 30, count) * 5000, random.integers(0, longest, count)], 1
        )
        ranges[random.random(count) < 0.2] = -1
        got = read_chunks(ChunkMap(sources, owners, ranges, masks))
        assert list(got.payloads) == [
            None if at < 0 else sources[owner].data[at : at + nbytes]
            for owner, (at, nbytes) in zip(owners, ranges, strict=True)
        ]
        assert (got.masks or [0] * count) == masks.tolist()


def test_neighbours_share_a_request_and_a_network_widens_the_gap():
    ranges = [(100_000, 10), (30, 10), (-1, -1), (0, 10)]
    assert requests_for(ranges) == [(0, 40), (100_000, 10)]
    assert requests_for(ranges, remote=True) == [(0, 100_010)]


def test_gaps_do_not_swell_a_read_of_small_chunks():
    ranges = [(at, 10) for at in range(0, 2**23, 2**17)]
    assert requests_for(ranges, remote=True) == ranges


@pytest.mark.parametrize("share", [0, 0.4, 1])
@pytest.mark.parametrize("counts", [(1,), (7,), (3, 1, 4)])
def test_an_index_finds_what_a_dictionary_of_its_listing_would(counts, share):
    random = np.random.default_rng(1)
    everything = random.permutation(np.argwhere(np.ones(counts)))
    coords = everything[random.random(len(everything)) < share]
    entries = random.integers(0, 99, (len(coords), 3))
    listing = dict(zip(map(tuple, coords.tolist()), entries.tolist(), strict=True))
    index = ChunkIndex.of(Watched(b""), counts, coords, entries[:, :2], entries[:, 2])
    found = index.find(everything)
    for row, coord in enumerate(map(tuple, everything.tolist())):
        *place, mask = listing.get(coord, [-1, -1, 0])
        assert found.ranges[row].tolist() == list(index.range_of(coord)) == place
        assert (0 if found.masks is None else found.masks[row]) == mask
    assert index.stored().tolist() == sorted(coords.tolist())


def test_shards_that_take_turns_at_being_replaced_are_all_read(tmp_path, monkeypatch):
    values = np.arange(1, 49)
    zarr.create_array(tmp_path, name="a", data=values, chunks=(2,), shards=(4,))
    excerpt, seen = Folder.excerpt, {}

    def with_a_busy_writer(self, key, ranges):
        """Each shard seems replaced once: the first at its second read, the others at a later."""
        found = excerpt(self, key, ranges)
        seen[key] = seen.get(key, 0) + 1
        replaced = seen[key] >= (2 if key.endswith("/0") else 4)
        return found and found._replace(identity=replaced)

    with cw.open(tmp_path, threads=1) as file:
        array = file["a"]
        monkeypatch.setattr(Folder, "excerpt", with_a_busy_writer)
        np.testing.assert_array_equal(array[...], values)
        monkeypatch.setattr(
            Folder, "excerpt", lambda *arguments: excerpt(*arguments)._replace(identity=object())
        )
        with pytest.raises(cw.errors.FileError, match="keeps being replaced"):
            array[...]


@pytest.mark.parametrize("shards", [None, (4,)])
@pytest.mark.parametrize("codec", [None, zarr.codecs.GzipCodec(), zarr.codecs.ZstdCodec()])
def test_text_is_weighed_from_the_few_bytes_that_note_each_chunks_size(tmp_path, codec, shards):
    options = {"chunks": (2,), "shards": shards, "compressors": codec}
    zarr.create_array(tmp_path, shape=(12,), dtype=str, **options)[:6] = ["x" * 1000] * 6
    with opened(tmp_path) as tree:
        # A chunk has a count, and then each text after its length.
        assert tree.backing("/").weigh(Box((2,), (12,))) == 2 * (4 + 2 * (4 + 1000))
