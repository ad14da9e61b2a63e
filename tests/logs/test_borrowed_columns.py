"""A link in one log's group to a column of another."""

import h5py
import pytest

import chunkwright as cw


def two_logs(path, link, **options):
    with cw.Log(path, group="motor", durable=False, **options) as motor:
        motor.extend({"angle": [[1], [2], [3]]})
        with cw.Log(path, group="data", durable=False) as data:
            data.extend({"counts": [10, 20, 30]})
            data.file.link(link, data.file["motor/angle"])


@pytest.mark.parametrize("link", ["data/angle", "data/x"])
@pytest.mark.parametrize("options", [{}, {"ragged": "angle"}], ids=["regular", "ragged"])
def test_a_log_leaves_the_column_of_another_alone(tmp_path, link, options):
    two_logs(path := tmp_path / "a.h5", link, **options)
    with cw.read_log(path, group="data") as log:
        assert len(log.to_xarray()) == (1 if options else 2)
    with cw.Log(path, group="data", durable=False) as data:
        data.truncate(1)
        data.extend({"counts": [21, 31, 41]})
    with cw.read_log(path, group="data") as log:
        assert log.to_pandas().to_dict("list") == {"counts": [10, 21, 31, 41]}
    cw.Log(path, "w", group="data", durable=False).close()
    with h5py.File(path) as file:
        assert file[link] == file["motor/angle"]
        assert file[link][:].ravel().tolist() == [1, 2, 3]


def test_a_prepared_group_may_link_to_a_column(tmp_path):
    two_logs(path := tmp_path / "a.h5", "plot/angle")
    with cw.Log(path, group="plot", durable=False) as log:
        log.append({"counts": 1})
    with h5py.File(path) as file:
        assert (len(file["plot/counts"]), len(file["plot/angle"])) == (1, 3)


@pytest.mark.parametrize("how", ["move", "copy", "link"])
def test_a_log_keeps_its_columns_under_another_name(tmp_path, how):
    two_logs(path := tmp_path / "a.h5", "data/angle")
    with h5py.File(path, "r+") as file:
        if how == "link":
            file["other"] = file["motor"]
        else:
            getattr(file, how)("motor", "other")
    with cw.Log(path, group="other", durable=False) as log:
        log.append({"angle": [4]})
    with h5py.File(path) as file:
        assert file["other/angle"][:, 0].tolist() == [1, 2, 3, 4]


def unmark(file):
    """Leave the logs as those from before marks."""
    file.visititems(lambda _, node: node.attrs.clear() if isinstance(node, h5py.Dataset) else None)


@pytest.mark.parametrize("options", [{}, {"dtypes": {"z": int}}], ids=["free", "declared"])
@pytest.mark.parametrize("second", [2, None])
def test_a_column_without_a_mark_keeps_its_name_beside_a_link(tmp_path, second, options):
    with cw.Log(path := tmp_path / "a.h5", durable=False) as log:
        log.extend({"a/x": [0, 0], "z": [1, second]})
    with h5py.File(path, "r+") as file:
        unmark(file)
        file["log/a/link"] = file["log/z"]
    if second is None:
        with cw.read_log(path) as log:
            assert list(log["z"]) == [1, None]
    with cw.Log(path, durable=False, **options) as log:
        with pytest.raises(cw.Error, match="lacks the column 'a/x'"):
            log.append({"z": 3})
        log.extend({"a/x": 0, "z": each} for each in (3, None))
    with cw.read_log(path) as log:
        assert (sorted(log), list(log["z"])) == (["a/x", "z"], [1, second, 3, None])
    with h5py.File(path) as file:
        assert file["log/a/link"] == file["log/z"]


def test_a_column_of_unknown_owner_is_not_truncated(tmp_path):
    two_logs(path := tmp_path / "a.h5", "data/angle")
    with h5py.File(path, "r+") as file:
        unmark(file)
    with cw.Log(path, group="data", durable=False) as log, pytest.raises(cw.Error, match="motor"):
        log.truncate(1)
    with h5py.File(path, "r+") as file:
        del file["data/angle"]
        file["data/angle"] = h5py.SoftLink("/motor/angle")
    with cw.Log(path, group="data", durable=False) as log:
        log.truncate(1)
    with h5py.File(path) as file:
        assert (len(file["data/counts"]), len(file["motor/angle"])) == (1, 3)
