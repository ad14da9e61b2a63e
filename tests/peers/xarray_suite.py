"""xarray's own backend tests: xarray writes, and our engine opens. test_xarray_suite.py runs them.

A test that opens no file through the engine is skipped, so that a pass counts.
XARRAY_SUITE_ENGINE=stock runs them with xarray's own engines, as a control.
"""

import contextlib
import os

import pytest
import xarray as xr
from xarray.tests.backends import test_netCDF4 as netcdf_tests
from xarray.tests.backends import test_zarr as zarr_tests
from xarray.tests.conftest import *  # noqa: F403

STOCK = os.environ.get("XARRAY_SUITE_ENGINE") == "stock"


class ThroughOurEngine:
    stock = "netcdf4"
    opener = staticmethod(xr.open_dataset)

    @contextlib.contextmanager
    def open(self, path, **options):
        self.reached = True
        with self.opener(path, engine=self.stock if STOCK else "chunkwright", **options) as opened:
            yield opened.to_dataset() if isinstance(opened, xr.DataTree) else opened

    @pytest.fixture(autouse=True)
    def skip_as_xarray_does(self, request):
        # The conftest that gives this mark its meaning is not in xarray's wheel.
        params = getattr(getattr(request.node, "callspec", None), "params", {})
        for mark in request.node.iter_markers("skip_if_param"):
            wanted = dict(mark.kwargs)
            reason, applies = wanted.pop("reason"), wanted.pop("condition", True)
            if applies and all(params.get(name) == value for name, value in wanted.items()):
                pytest.skip(reason)

    @pytest.fixture(autouse=True)
    def count_only_if_reached(self, request):
        self.reached, run = False, request.node.runtest

        def runtest():
            try:
                run()
            finally:
                if not self.reached:
                    pytest.skip("never reaches the engine")

        request.node.runtest = runtest


class TestNetCDF4(ThroughOurEngine, netcdf_tests.TestNetCDF4Data):
    pass


class TestNetCDF4ViaDask(ThroughOurEngine, netcdf_tests.TestNetCDF4ViaDaskData):
    pass


class TestNetCDF4AsTree(ThroughOurEngine, netcdf_tests.TestNetCDF4Data):
    opener = staticmethod(xr.open_datatree)


class TestNetCDF4Classic(ThroughOurEngine, netcdf_tests.TestNetCDF4ClassicViaNetCDF4Data):
    pass


class TestNetCDF3(ThroughOurEngine, netcdf_tests.TestNetCDF3ViaNetCDF4Data):
    pass


class TestCDF5(ThroughOurEngine, netcdf_tests.TestNetCDF3ViaNetCDF4Data):
    file_format = "NETCDF3_64BIT_DATA"


@pytest.mark.usefixtures("default_zarr_format")
class TestZarr(ThroughOurEngine, zarr_tests.TestZarrDirectoryStore):
    stock = "zarr"
