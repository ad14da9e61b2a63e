"""Views are written in a few lines, and any tree can be a part of a join."""

import contextlib
import pickle

import pytest
import xarray as xr

import chunkwright as cw
from chunkwright.engine.routes import open_access
from chunkwright.errors import MissingFileError, ReadOnlyError
from chunkwright.formats.opening import open_tree
from chunkwright.views.concat.tree import ConcatView
from chunkwright.views.view import FileView, View

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


class WithoutExtra(View):
    def shows(self, path):
        return path != "/extra"


def day(t):
    return xr.Dataset({"v": ("time", [10.0 * t])}, {"time": [t]})


def test_open_trees_views_and_joins_are_all_parts(tmp_path):
    paths = [str(tmp_path / name) for name in ("0.zarr", "1.nc", "2.nc", "3.nc")]
    day(0).to_zarr(paths[0])
    day(1).assign(extra=1).to_netcdf(paths[1])
    day(2).to_netcdf(paths[2])
    day(3).to_netcdf(paths[3])
    inner = ConcatView([FileView(paths[3]), open_tree(paths[2])], "time")
    parts = [inner, WithoutExtra(FileView(paths[1])), open_tree(paths[0])]
    with contextlib.closing(ConcatView(parts, "time")) as joined:
        assert sorted(joined.children("/")) == ["time", "v"]
        assert open_access(joined.backing("/v")).read(...).tolist() == [0, 10, 20, 30]
        assert list(joined.inputs()) == paths
        assert joined.location == f"{paths[0]} and 3 more"
        with pytest.raises(ReadOnlyError, match="view"):
            joined.create_group("/g")


def test_a_view_of_a_file_outlives_a_release_and_a_pickle(tmp_path):
    day(1).assign(extra=1).to_netcdf(tmp_path / "a.nc")
    with contextlib.closing(WithoutExtra(FileView(str(tmp_path / "a.nc")))) as view:
        assert (view.format, view.kind("/extra")) == ("netcdf4", None)
        view.release()
        with contextlib.closing(pickle.loads(pickle.dumps(view))) as sent:
            assert sorted(view.array_paths()) == sorted(sent.array_paths()) == ["/time", "/v"]


def test_opening_a_pattern_points_to_combine(tmp_path):
    with pytest.raises(MissingFileError, match=r"cw\.combine takes a pattern"):
        cw.open(tmp_path / "*.h5")
