"""The NeXus example, as nexusformat reads it."""

import pytest
from support.examples import example_output


@pytest.mark.filterwarnings("ignore")  # nexusformat warns about its own affairs.
def test_the_example_is_plottable_data(tmp_path):
    from nexusformat.nexus import nxload

    assert "41 points" in example_output("nexus_scan.py", tmp_path)
    root = nxload(tmp_path / "scan.nxs")
    data = root.plottable_data
    (theta,), counts = data.nxaxes, data.nxsignal.nxdata
    assert (data.nxpath, data.is_plottable()) == ("/entry/data", True)
    assert (theta.attrs["units"], theta.nxdata[counts.argmax()]) == ("degree", 0)
    assert (counts == root["entry/instrument/detector/data"].nxdata.sum(axis=(1, 2))).all()
    assert root["entry/sample/temperature/value"].shape == (5,)
    assert root["entry/title"].nxvalue == "Rocking curve"
