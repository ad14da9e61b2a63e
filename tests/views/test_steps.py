"""Files of one step each, with a scalar coordinate, join as xarray's `concat` stacks them."""

import numpy as np
import pytest
import xarray as xr
from support.joins import without_history

import chunkwright as cw
from chunkwright.errors import DataError
from chunkwright.views.concat import survey

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


@pytest.fixture
def whole():
    time = xr.date_range("2020-01-01", periods=4, freq="6h").values
    edges = np.stack([time, time + np.timedelta64(6, "h")], axis=1)
    values = np.arange(24, dtype="f4").reshape(4, 2, 3)
    dataset = xr.Dataset(
        {
            "v": (("time", "y", "x"), np.where(values == 7, np.nan, values)),
            "count": ("time", [5, 5, 5, 5]),
            "note": ("time", np.array(["a", "bb", "", "é"], object)),
            "time_bounds": (("time", "two"), edges),
            "crs": ((), 0),
        },
        {
            "time": ("time", time, {"bounds": "time_bounds"}),
            "x": [1.0, 2.0, 3.0],
            "height": 2.0,
            "lat": (("y", "x"), values[0]),
            "cycle": ("time", [1, 1, 1, 2]),
        },
    )
    dataset.v.attrs["grid_mapping"] = "crs"
    return dataset


def save(part, path, kind="NETCDF4"):
    """Each file counts from its own time, as those of a forecast do."""
    units = {"units": f"hours since {np.ravel(part.time)[0].astype('M8[s]')}"}
    if kind == 3:
        part.to_zarr(path, zarr_format=kind, encoding={"time": units})
    else:
        part.to_netcdf(path, format=kind, encoding={"time": units})
    return path


@pytest.mark.parametrize(
    ("kind", "kept"), [("NETCDF3_CLASSIC", False), ("NETCDF4", True), ("NETCDF4", False), (3, True)]
)
def test_data_and_labels_that_vary_gain_the_dimension(whole, tmp_path, monkeypatch, kind, kept):
    if not kept:
        monkeypatch.setattr(survey, "_KEPT_NBYTES", 0)
    if kind == "NETCDF3_CLASSIC":
        whole = whole.drop_vars("note")  # Its characters would differ in number.
    paths = [save(whole.isel(time=t), tmp_path / f"part{t}", kind) for t in (2, 0, 1, 3)]
    target = tmp_path / ("all.nc" if kept else "all.zarr")
    cw.rechunk(paths, target, concat="time", chunks={"time": 3}, verify=True)
    xr.testing.assert_identical(without_history(xr.load_dataset(target)), whole)


@pytest.mark.parametrize("parts", [[0, slice(1, 4)], [slice(3), 3]])
@pytest.mark.filterwarnings("ignore:these attributes differ.*@coordinates")
def test_single_steps_join_with_files_that_have_the_dimension(whole, tmp_path, parts):
    paths = [save(whole.isel(time=part), tmp_path / f"{i}.nc") for i, part in enumerate(parts)]
    cw.rechunk(paths, tmp_path / "all.nc", concat="time")
    xr.testing.assert_identical(without_history(xr.load_dataset(tmp_path / "all.nc")), whole)


def test_steps_labelled_with_text_stay_in_the_order_given(tmp_path):
    whole = xr.Dataset({"v": (("member", "x"), np.eye(2))}, {"member": ["r2", "r1"]})
    for index in range(2):
        whole.isel(member=index).to_netcdf(tmp_path / f"{index}.nc")
    cw.rechunk(tmp_path / "*.nc", tmp_path / "all.zarr", concat="member")
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "all.zarr"), whole)


def test_steps_that_repeat_or_lie_on_another_grid_are_refused(whole, tmp_path):
    first = save(whole.isel(time=0), tmp_path / "first.nc")
    for part, message in [
        (whole.isel(time=0), "'/time' overlaps"),
        (whole.isel(time=1).assign_coords(x=[1.0, 2.0, 4.0]), "'/x' has one set of values"),
    ]:
        with pytest.raises(DataError, match=message):
            cw.rechunk([first, save(part, tmp_path / "odd.nc")], tmp_path / "j.nc", concat="time")
