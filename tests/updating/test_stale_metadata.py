"""`verify` and `update` on stores whose consolidated metadata zarr-python has left behind."""

import shutil

import numpy as np
import pytest
import zarr
from support.archives import archive_of, days, load, save

import chunkwright as cw

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def recreate(group, _):
    old = group["count"]
    names = {"dimension_names": ["time"]} if group.metadata.zarr_format == 3 else {}
    group.create_array(
        "count", data=old[:], chunks=(1,), attributes=dict(old.attrs), overwrite=True, **names
    )


CHANGES = {
    r"'lon' the shape [3] for [2]": lambda group, _: group["lon"].resize((2,)),
    "'tas' other attributes": lambda group, _: group["tas"].attrs.update(units="degC"),
    "lacks 'inner/more'": lambda group, _: group["inner"].create_group("more"),
    "'count', which is gone": lambda _, path: shutil.rmtree(path / "count"),
    "'count' another type, fill, layout or codec": recreate,
}


@pytest.mark.parametrize("version", [2, 3])
def test_each_change_that_xarray_would_miss_is_reported(tmp_path, version):
    dataset = days(range(3)).assign_attrs(absent=np.nan)
    original = archive_of(dataset, tmp_path, f"zarr{version}")
    save(days([0])[["count"]], original, group="inner", mode="a", zarr_format=version)
    assert cw.verify(original)
    for number, (words, change) in enumerate(CHANGES.items()):
        path = shutil.copytree(original, tmp_path / f"{number}.zarr")
        change(zarr.open_group(path, use_consolidated=False), path)
        (found,) = (each for each in cw.verify(path).differences if "stale" in each.message)
        assert words in found.message
        zarr.consolidate_metadata(path)
        assert "stale" not in str(cw.verify(path))


@pytest.mark.parametrize(("listing", "group"), [(".zmetadata", None), ("zarr.json", "daily")])
def test_an_update_that_finds_its_steps_makes_xarray_find_them_too(tmp_path, listing, group):
    path = save(days([0]), tmp_path / "a.zarr", group=group, zarr_format=3 if group else 2)
    before = (path / listing).read_bytes()
    save(days([1]), path, group=group, append_dim="time")
    (path / listing).write_bytes(before)
    with pytest.warns(cw.errors.ChunkwrightWarning, match="was stale"):
        assert cw.update(path / (group or ""), days([1])).skipped == 1
    assert load(path, group=group).identical(days([0, 1]))
