"""Rounded copies, as netCDF4, h5py, xarray and zarr-python find them."""

import json
import shutil

import h5py
import netCDF4
import numpy as np
import pytest
import xarray
import zarr

import chunkwright as cw
from chunkwright.cli.main import main
from chunkwright.engine.transfer import Mover

FILL = np.float32(1e20)
ROUNDED = ("t2m", "tp")


def weather(path, first=0, steps=6, format="NETCDF4"):
    """Two fields, among all that must stay exact. A step's values depend only on its time."""
    fixed = np.random.default_rng(0)
    with netCDF4.Dataset(path, "w", format=format) as file:
        for dim, length in {"time": None, "y": 20, "x": 30, "nv": 2}.items():
            file.createDimension(dim, length)

        def add(name, dims, values, dtype="f4", fill=None, **attrs):
            variable = file.createVariable(name, dtype, dims, zlib=True, fill_value=fill)
            variable.set_auto_maskandscale(False)
            variable.setncatts(attrs)
            variable[:] = values

        times = np.arange(first, first + steps)
        noise = np.array([np.random.default_rng(t).random((20, 30)) for t in times])
        add("time", ("time",), times + 0.123, "f8", units="days since 2000-1-1", bounds="ends")
        add("ends", ("time", "nv"), times[:, None] + [0.001, 0.999], "f8")
        add("x", ("x",), fixed.random(30).cumsum())
        for name in "height", "area", "orography":
            add(name, ("y", "x"), fixed.random((20, 30)) * 1000)
        cube, t2m = ("time", "y", "x"), 250 + 50 * noise
        t2m[:, 0, :3] = FILL, np.nan, -np.inf
        add("t2m", cube, t2m, fill=FILL, coordinates="height", cell_measures="area: area")
        add("tp", cube, noise**8, "f8", valid_range=[0, 0.999])
        add("packed", cube, noise * 1000, "i2", scale_factor=0.01)
    return path


def stored(path):
    engine = {"engine": "zarr", "consolidated": False} if path.suffix == ".zarr" else {}
    with xarray.open_dataset(path, decode_cf=False, **engine) as data:
        return data.load()


def largest_error(old, new):
    finite = np.isfinite(old)
    assert old[~finite].tobytes() == new[~finite].astype(old.dtype).tobytes()
    return np.abs(old[finite].astype("f8") - new[finite]).max()


def errors_of(report):
    return {array.name[1:]: array.max_error for array in report.arrays if array.rounding}


@pytest.mark.parametrize(
    ("format", "name", "options"),
    [
        ("NETCDF4", "b.nc", {}),
        ("NETCDF4_CLASSIC", "b.nc", {"chunks": {"time": -1, "x": 7}}),
        ("NETCDF3_CLASSIC", "b.nc", {"compression": "gzip"}),
        ("NETCDF4", "b.zarr", {}),
        ("NETCDF4", "b.zarr", {"zarr_format": 2}),
    ],
)
def test_a_copy_keeps_to_its_limits_and_records_them(tmp_path, format, name, options):
    source, target = weather(tmp_path / "a.nc", format=format), tmp_path / name
    limits = {"max_error": {"t2m": 0.01, "tp": "1%"}}
    report = cw.rechunk(source, target, verify=True, **limits, **options)
    old, new = stored(source), stored(target)
    assert errors_of(report) == {n: largest_error(old[n].values, new[n].values) for n in ROUNDED}
    assert 0.005 < errors_of(report)["t2m"] <= 0.01
    assert (abs(new.tp - old.tp) <= old.tp / 100).all()
    assert ((new.tp <= 0.999) == (old.tp <= 0.999)).all()
    for other in set(old.variables) - set(ROUNDED):
        assert np.array_equal(old[other], new[other])
    assert new.t2m.rounding_step == 2**-6 and "quantization" not in new.t2m.attrs
    assert new.tp.quantization_nsb == 6
    assert new[new.tp.quantization].attrs == {
        "algorithm": "bitround",
        "implementation": f"Chunkwright version {cw.__version__}",
    }
    assert cw.verify(source, target, **limits)
    assert not cw.verify(source, target)
    assert not cw.verify(source, target, max_error={"t2m": 0.005, "tp": "1%"})
    if name == "b.nc":
        with netCDF4.Dataset(target, "a") as file:
            assert file["tp"].quantization_nsb.dtype == "i4"
            file["quantization_info"].comment = "netCDF can still write here"


def test_one_limit_for_all_spares_what_cf_excludes(tmp_path):
    source = weather(tmp_path / "a.nc")
    report = cw.rechunk(source, tmp_path / "b.nc", keepbits=5)
    assert set(errors_of(report)) == {*ROUNDED, "orography"}
    report = cw.rechunk(source, tmp_path / "c.nc", keepbits=5, max_error="tp=0", arrays=ROUNDED)
    assert set(errors_of(report)) == {"t2m"}
    for name, cause in {"area": "describes", "packed": "packed", "t2": "Did you mean"}.items():
        with pytest.raises(cw.errors.OptionError, match=cause):
            cw.rechunk(source, tmp_path / "d.nc", max_error={name: 1})


def test_hdf5_keeps_all_that_a_clone_keeps(tmp_path):
    values, source, target = (
        np.random.default_rng(0).random(50),
        tmp_path / "a.h5",
        tmp_path / "b.h5",
    )
    with h5py.File(source, "w", userblock_size=512) as file:
        file["kind"] = np.dtype(">f4")
        data = file.create_dataset("g/data", data=values, dtype=file["kind"], compression="lzf")
        file["alias"], file["soft"] = data, h5py.SoftLink("/g/data")
        file["pointers"] = np.array([data.ref], h5py.ref_dtype)
        data.attrs["region"], data.attrs["actual_range"] = data.regionref[2:4], [0.01, 0.99]
        file.create_dataset("lossy", data=values, scaleoffset=3)
        file.create_dataset("half", data=values, dtype="f2", compression="gzip")
        sparse = file.create_dataset(
            "sparse", (500,), "f4", chunks=(50,), fillvalue=0.3, compression=1
        )
        sparse[:50] = values
        file["position"], file["time"] = values, values
        file["position"].make_scale()
    with pytest.warns(cw.errors.ChunkwrightWarning, match="gzip in place of"):
        report = cw.rechunk(source, target, max_error=0.1, verify=True)
    assert set(errors_of(report)) == {"alias", "lossy", "half", "sparse"}
    with h5py.File(source) as old, h5py.File(target) as new:
        assert list(new) == list(old) and new.userblock_size == 512
        data = new["soft"]
        assert data == new["alias"] == new[new["pointers"][0]] and data.id.get_type().committed()
        assert data.compression == "lzf" and list(data.attrs["actual_range"]) == [0, 1]
        assert np.array_equal(data[data.attrs["region"]], np.round(values[2:4] * 8) / 8)
        for name in "lossy", "half":
            assert np.array_equal(new[name], np.round(old[name][:] * 8) / 8)
        assert new["sparse"].id.get_num_chunks() == 1 and new["sparse"][-1] == np.float32(0.3)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_keeps_its_attributes_and_files_in_place(tmp_path, zarr_format):
    import numcodecs

    values, store = np.random.default_rng(0).random(50) * 10, tmp_path / "a.zarr"
    root = zarr.create_group(store, zarr_format=zarr_format, attributes={"a": {"b": [None]}})
    lossy = {"filters": [numcodecs.FixedScaleOffset(0, 7, "f8")]} if zarr_format == 2 else {}
    old = root.create_array("data", data=values, attributes={"c": None}, **lossy)[:]
    (store / "README").write_text("mine")
    with pytest.warns(cw.errors.ChunkwrightWarning, match="cannot be undone"):
        cw.rechunk(
            store, store, max_error=0.25, overwrite=True, verify=True, zarr_format=zarr_format
        )
    root = zarr.open_group(store)
    assert root.attrs.asdict() == {"a": {"b": [None]}} and (store / "README").read_text() == "mine"
    assert root["data"].attrs.asdict() == {"c": None, "rounding_step": 0.5}
    assert np.array_equal(root["data"][:], np.round(old * 2) / 2)


def test_what_lies_behind_links_is_rounded_if_they_are_followed(tmp_path):
    weather(tmp_path / "far.nc")
    with h5py.File(source := tmp_path / "a.h5", "w") as file:
        for name in "t2m", "area", "height", "time", "y", "x":
            file[name] = h5py.ExternalLink("far.nc", name)
    report = cw.rechunk(source, tmp_path / "b.h5", keepbits=5, follow_links=True, verify=True)
    assert set(errors_of(report)) == {"t2m"}


@pytest.mark.parametrize("name", ["b.nc", "b.zarr"])
def test_a_plan_foresees_the_size_at_each_level(tmp_path, name):
    rng, format = np.random.default_rng(0), {"b.nc": "netcdf4", "b.zarr": "zarr3"}[name]
    values = (280 + rng.normal(size=(40, 60, 120)).cumsum(axis=2)).astype("f4")
    data = xarray.Dataset({"a": (("t", "y", "x"), values, {"units": "K"})})
    data.to_netcdf(
        source := tmp_path / "a.nc", encoding={"a": {"zlib": True, "chunksizes": (1, 60, 120)}}
    )
    plan = cw.plan(source, format=format, max_error=0.3)
    exact, *levels = plan.error_levels["a"].levels
    assert exact.option is None and len(levels) >= 4
    assert "--max-error 0.3 (asked)  0.25 K" in str(plan)
    assert json.loads(json.dumps(plan.to_dict()))["error_levels"]["a"]["units"] == "K"
    for level in levels[0], levels[2]:
        flag, limit = level.option.split()
        target = tmp_path / f"{limit}{name}"
        report = cw.rechunk(source, target, **{flag[2:].replace("-", "_"): limit})
        files = [each for each in (target, *target.rglob("*")) if each.is_file()]
        assert sum(each.stat().st_size for each in files) == pytest.approx(level.nbytes, rel=0.1)
        assert errors_of(report)["a"] == pytest.approx(level.max_error, rel=0.01)


def test_rounding_again_records_the_coarser(tmp_path):
    paths = [weather(tmp_path / "a.nc"), *(tmp_path / f"{name}.nc" for name in "bcd")]
    cw.rechunk(paths[0], paths[1], keepbits=9)
    cw.rechunk(paths[1], tmp_path / "same.nc", keepbits=9)
    for source, target, bits in zip(paths[1:], paths[2:], (12, 4), strict=False):
        with pytest.warns(cw.errors.ChunkwrightWarning, match="'/tp' to 9 bits.* errors add up"):
            cw.rechunk(source, target, keepbits=bits, verify=True)
    assert [stored(path).tp.quantization_nsb for path in paths[1:]] == [9, 9, 4]
    assert set(stored(paths[3])) == set(stored(paths[1]))


def test_rounding_that_gains_nothing_warns(tmp_path):
    source = weather(tmp_path / "a.nc", format="NETCDF3_CLASSIC")
    with pytest.warns(cw.errors.ChunkwrightWarning, match="only with compression"):
        cw.rechunk(source, tmp_path / "b.nc", keepbits=5, dry_run=True)
    with pytest.warns(cw.errors.ChunkwrightWarning, match="nothing in .* is rounded"):
        cw.rechunk(source, tmp_path / "b.nc", keepbits=5, variables="packed")


def test_joins_round_as_one_file_does(tmp_path):
    parts = [weather(tmp_path / f"{first}.nc", first, 3) for first in (0, 3)]
    cw.rechunk(weather(tmp_path / "all.nc"), tmp_path / "one.nc", keepbits=7)
    cw.rechunk(parts, tmp_path / "two.nc", concat="time", keepbits=7, verify=True)
    expected = stored(tmp_path / "one.nc")
    assert stored(tmp_path / "two.nc").equals(expected)
    with cw.combine(parts, concat="time", keepbits=7) as cube:
        assert np.array_equal(cube["tp"][1:5, ::2, 3], expected.tp[1:5, ::2, 3])
    copies = [tmp_path / "one.nc", shutil.copy(tmp_path / "one.nc", tmp_path / "twin.nc")]
    cw.rechunk(copies, tmp_path / "stack.nc", stack="run", variables="tp")
    assert stored(tmp_path / "stack.nc").quantization_info.shape == ()


def test_a_join_records_the_coarsest_rounding_of_its_parts(tmp_path):
    for first, bits, error in (0, 9, 0.01), (3, 4, 0.5):
        part = weather(tmp_path / f"exact{first}.nc", first, 3)
        cw.rechunk(part, tmp_path / f"{first}.nc", keepbits={"tp": bits}, max_error={"t2m": error})
    cw.rechunk(tmp_path / "?.nc", tmp_path / "all.nc", concat="time")
    found = stored(tmp_path / "all.nc")
    assert (found.tp.quantization_nsb, found.t2m.rounding_step) == (4, 1)


def test_a_batch_takes_limits_for_variables_that_some_files_lack(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ROUNDED:
        cw.rechunk(weather(tmp_path / "a.nc"), tmp_path / "in" / f"{name}.nc", variables=name)
    job = {"source": tmp_path / "in" / "*.nc", "into": tmp_path / "out", "threads": 1}
    job["memory"] = "50MB"
    with pytest.warns(cw.errors.ChunkwrightWarning, match="'typo' rounded nothing"):
        report = cw.rechunk(**job, max_error="t2m=0.5,tp=1%,typo=1")
    assert [list(file.max_errors) for file in report.files] == [["/t2m"], ["/tp"]]
    assert len(cw.rechunk(**job, max_error="t2m=0.5,tp=1%", resume=True).skipped) == 2
    for other in "t2m=0.1,tp=0.1%", None:
        with pytest.warns(cw.errors.ChunkwrightWarning, match="not the copy that these options"):
            assert not cw.rechunk(**job, max_error=other, resume=True)


def test_resuming_needs_the_same_limits(tmp_path, monkeypatch):
    source, target, move = weather(tmp_path / "a.nc"), tmp_path / "b.zarr", Mover.move

    def interrupt(mover, *arguments):
        if "'/tp'" in mover._source.label:
            raise KeyboardInterrupt
        move(mover, *arguments)

    job = {"resume": True, "compression": "zstd", "verify": True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Mover, "move", interrupt)
        cw.rechunk(source, target, keepbits=7, **job)
    for other in 8, None:
        with pytest.raises(cw.Error, match="options have changed"):
            cw.rechunk(source, target, keepbits=other, **job)
    errors = errors_of(cw.rechunk(source, target, keepbits=7, **job))
    assert errors["t2m"] is None and errors["tp"] > 0


def test_verify_measures_over_the_data_in_its_own_units(tmp_path, capsys):
    first, second = weather(tmp_path / "a.nc"), weather(tmp_path / "b.nc")
    with netCDF4.Dataset(second, "a") as file:
        file.set_auto_maskandscale(False)
        file["t2m"][5, 3] += 0.5
        file["packed"][0, 0, 0] += 3
    assert main(["verify", str(first), str(second), "--json"]) == 1
    found = {each["path"]: each for each in json.loads(capsys.readouterr().out)["deviations"]}
    assert found["/t2m"]["largest"] == pytest.approx(0.5, abs=1e-4)
    assert found["/t2m"]["rms"] == pytest.approx(0.5 * (30 / (3600 - 18)) ** 0.5, rel=1e-4)
    assert found["/packed"]["largest"] == pytest.approx(0.03)
    limits = ["--max-error", "0.6", "--max-error", "packed=0.04"]
    assert main(["verify", str(first), str(second), *limits]) == 0
    assert "agree within" in capsys.readouterr().out
    for name, index, value in ("t2m", (0, 0, 0), 280), ("x", 0, 0.5):
        with netCDF4.Dataset(weather(second), "a") as file:
            file[name][index] = value
        assert not cw.verify(first, second, max_error=1e30)


@pytest.mark.parametrize("name", ["cube.nc", "cube.zarr"])
def test_an_update_keeps_to_the_rounding_of_its_archive(tmp_path, name):
    archive, limits = tmp_path / name, {"keepbits": 6, "max_error": {"t2m": 0.01}}
    cw.rechunk(weather(tmp_path / "old.nc", 0, 4), archive, chunks={"time": 3}, **limits)
    new = weather(tmp_path / "new.nc", 2, 4)
    report = cw.update(archive, new, verify=True)
    assert (report.added, report.skipped) == (2, 2)
    assert 0.005 < next(a.max_error for a in report.arrays if a.name == "/t2m") <= 0.01
    cw.rechunk(weather(tmp_path / "all.nc"), tmp_path / f"whole-{name}", **limits)
    assert stored(archive).equals(stored(tmp_path / f"whole-{name}"))
    assert cw.update(archive, new).skipped == cw.update(archive, new, **limits).skipped == 4
    with pytest.raises(cw.errors.OptionError, match="an update keeps to that"):
        cw.update(archive, new, max_error={"t2m": 1})
    with netCDF4.Dataset(new, "a") as file:
        file["t2m"][1, 5, 5] += 0.02
    with pytest.raises(cw.errors.DataError, match="differs in 1 step"):
        cw.update(archive, new)


@pytest.mark.parametrize(
    ("name", "options"), [("a.nc", {}), ("a.zarr", {"zarr_format": 2}), ("a.zarr", {})]
)
def test_an_update_can_start_the_rounding(tmp_path, name, options):
    cw.rechunk(weather(tmp_path / "old.nc", 0, 2), archive := tmp_path / name, **options)
    cw.update(archive, weather(tmp_path / "new.nc", 1, 3), keepbits={"tp": 4})
    cw.update(archive, whole := weather(tmp_path / "all.nc"))
    cw.rechunk(whole, tmp_path / "rounded.nc", keepbits={"tp": 4})
    found = stored(archive)
    assert np.array_equal(found.tp[:2], stored(whole).tp[:2])
    assert np.array_equal(found.tp[2:], stored(tmp_path / "rounded.nc").tp[2:])
    assert found[found.tp.quantization].algorithm == "bitround"


def test_an_archive_that_netcdf_rounded_takes_doubles_within_its_bound(tmp_path):
    values = 1 + np.random.default_rng(0).random((4, 500))
    values[:, :2] = 1 + 2**-9, 1 + 3 * 2**-9 - 2**-40  # A tie, and one only once it is narrowed.
    bit_round = {"significant_digits": 8, "quantize_mode": "BitRound"}
    for name, dtype, steps, options in ("a.nc", "f4", 2, bit_round), ("new.nc", "f8", 4, {}):
        with netCDF4.Dataset(tmp_path / name, "w") as file:
            file.createDimension("time", None)
            file.createDimension("x", 500)
            file.createVariable("time", "i4", ("time",))[:] = range(steps)
            file.createVariable("v", dtype, ("time", "x"), **options)[:] = values[:steps]
            cells = np.round(values * 2**8) / 2**8 if options else values
            file.createVariable("w", dtype, ("time", "x"))[:] = cells[:steps]
            file["w"].setncatts({"rounding_step": 2**-8} if options else {})
    report = cw.update(tmp_path / "a.nc", tmp_path / "new.nc")
    assert (report.added, report.skipped) == (2, 2)
    for array, bound in zip(report.arrays[1:], (values[2:] * 2**-9, 2**-9), strict=True):
        errors = abs(stored(tmp_path / "a.nc")[array.name[1:]].values - values)[2:]
        assert (errors <= bound).all() and 2**-10 < errors.max() == array.max_error


def series(path, first=0, attrs=None, **options):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None)
        file.createVariable("time", "i4", ("time",))[:] = range(first, first + 50)
        variable = file.createVariable("v", "f4", ("time",), zlib=True, **options)
        variable[:] = 1 + np.random.default_rng(first).random(50)
        variable.setncatts(attrs or {})
    return path


def test_the_record_of_netcdf_follows_a_coarser_rounding(tmp_path):
    fine, coarse = (
        series(tmp_path / f"{bits}.nc", first, significant_digits=bits, quantize_mode="BitRound")
        for first, bits in ((0, 14), (50, 5))
    )
    cw.rechunk([fine, coarse], tmp_path / "joined.nc", concat="time")
    with pytest.warns(cw.errors.ChunkwrightWarning, match="'/v' to 14 bits"):
        cw.rechunk(fine, tmp_path / "again.nc", keepbits=5, verify=True)
    for name in "joined.nc", "again.nc":
        with netCDF4.Dataset(tmp_path / name) as file:
            assert file["v"].quantization() == (5, "BitRound")


def test_a_record_of_few_digits_outlasts_a_rounding_to_many_bits(tmp_path):
    source = series(tmp_path / "a.nc", attrs={"quantization_nsd": 3})
    for bits, record in (12, {"quantization_nsd": 3}), (4, {"quantization_nsb": 4}):
        with pytest.warns(cw.errors.ChunkwrightWarning, match="3 significant digits"):
            cw.rechunk(source, target := tmp_path / f"{bits}.nc", keepbits=bits)
        attrs = stored(target).v.attrs
        assert {name: attrs[name] for name in attrs if "_ns" in name} == record


@pytest.mark.parametrize("order", [1, -1])
def test_a_join_of_exact_and_rounded_files_has_the_whole_record(tmp_path, order):
    exact, other = (series(tmp_path / f"{first}.nc", first) for first in (0, 50)[::order])
    cw.rechunk(other, tmp_path / "rounded.nc", keepbits=5)
    cw.rechunk([exact, tmp_path / "rounded.nc"][::order], tmp_path / "all.nc", concat="time")
    found = stored(tmp_path / "all.nc")
    assert found.v.quantization_nsb == 5 and found[found.v.quantization].algorithm == "bitround"


@pytest.mark.parametrize("limit", [None, 0.001, 0.5])
def test_an_update_warns_of_steps_that_were_rounded_otherwise(tmp_path, limit):
    archive, new = tmp_path / "archive.nc", tmp_path / "new.nc"
    cw.rechunk(series(tmp_path / "a.nc"), archive, max_error=limit)
    cw.rechunk(series(tmp_path / "b.nc", 50), new, max_error=0.1)
    with pytest.warns(cw.errors.ChunkwrightWarning, match="'/v' to steps of 0.125"):
        cw.update(archive, new)
    assert cw.update(archive, new).skipped == 50
    cw.rechunk(series(tmp_path / "c.nc", 100), new, max_error=limit, overwrite=True)
    assert cw.update(archive, new).added == 50


@pytest.mark.parametrize("selection", [{"drop": "t2m"}, {"variables": ["tp", "area", "height"]}])
@pytest.mark.parametrize("count", [1, 2])
def test_coordinates_stay_exact_without_the_variable_that_names_them(tmp_path, selection, count):
    parts = [weather(tmp_path / f"{first}.nc", first, 1) for first in range(count)]
    joining = {"concat": "time"} if count > 1 else {}
    report = cw.rechunk(parts, tmp_path / "b.nc", keepbits=3, **selection, **joining)
    assert set(errors_of(report)) - {"orography"} == {"tp"}
    assert np.array_equal(stored(tmp_path / "b.nc").area, stored(parts[0]).area)


def test_a_file_of_cell_areas_is_rounded_only_by_name(tmp_path):
    source = series(tmp_path / "a.nc", attrs={"standard_name": "cell_area"})
    with pytest.warns(cw.errors.ChunkwrightWarning, match="nothing in .* is rounded"):
        cw.rechunk(source, tmp_path / "b.nc", keepbits=3)
    assert errors_of(cw.rechunk(source, tmp_path / "c.nc", keepbits={"v": 3}))["v"]


@pytest.mark.parametrize("name", ["MissingValue", "CodeMissingValue", "fill_value", "_NoData"])
def test_fills_that_other_conventions_declare_keep_their_bits(tmp_path, name):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        data = file.create_dataset("v", data=np.float32([-9999.9, 1.1]), compression="gzip")
        data.attrs[name] = np.bytes_("-9999.9") if name.startswith("Code") else -9999.9
    cw.rechunk(tmp_path / "a.h5", tmp_path / "b.h5", keepbits=2)
    with h5py.File(tmp_path / "b.h5") as file:
        assert list(file["v"]) == [np.float32(-9999.9), 1]


def test_verify_takes_the_rounded_file_first_too(tmp_path):
    cw.rechunk(source := series(tmp_path / "a.nc"), tmp_path / "b.nc", keepbits=7)
    assert cw.verify(tmp_path / "b.nc", source, max_error=0.01)


@pytest.mark.parametrize("name", ["b.nc", "b.zarr"])
def test_xarray_objects_round_as_their_files_do(tmp_path, name):
    source, target = weather(tmp_path / "a.nc"), tmp_path / name
    cw.rechunk(source, tmp_path / "file.nc", keepbits=7)
    with xarray.open_dataset(source, decode_times=False, drop_variables="packed") as data:
        exact = data.load().copy(deep=True)
        cw.rechunk(data, target, keepbits=7, verify=True)
        assert data.identical(exact)
    found, expected = stored(target), stored(tmp_path / "file.nc")
    for each in "tp", "area", "height", "ends":
        assert np.array_equal(found[each], expected[each])


@pytest.mark.parametrize("fill", [0.0, None])
def test_no_value_becomes_the_zero_that_xarray_masks_in_zarr_2(tmp_path, fill):
    data = xarray.Dataset({"rain": ("time", [0.001, 0.3, 1.1])}, {"time": [1, 2, 3]})
    source, target = tmp_path / "a.zarr", tmp_path / "b.zarr"
    data.to_zarr(source, zarr_format=2, encoding={"rain": {"_FillValue": fill}})
    cw.rechunk(source, target, max_error=0.125, zarr_format=2, verify=True)
    cw.update(target, data.assign_coords(time=[4, 5, 6]))
    found = xarray.load_dataset(target, engine="zarr").rain.values.tolist()
    assert found == [0 if fill is None else 0.001, 0.25, 1] * 2


@pytest.mark.parametrize("limit", [{"max_error": 0.1}, {"keepbits": 3}])
def test_an_update_does_not_round_by_a_record_that_arithmetic_left_over(tmp_path, limit):
    cw.rechunk(series(tmp_path / "exact.nc"), tmp_path / "rounded.nc", **limit)
    old, new = stored(tmp_path / "rounded.nc"), stored(series(tmp_path / "new.nc", 50))
    for data in old, new:
        data["v"] = data.v.copy(data=data.v.values / 1000)
    old.to_netcdf(archive := tmp_path / "archive.nc")
    with pytest.warns(cw.errors.ChunkwrightWarning, match="'/v' are not rounded as the attributes"):
        cw.update(archive, new)
    assert np.array_equal(stored(archive).v[50:], new.v)


def test_auto_is_not_advised_to_one_who_gave_it(tmp_path):
    xarray.Dataset({"v": ("x", [1.1, 2.2])}).to_netcdf(source := tmp_path / "a.nc")
    assert errors_of(cw.rechunk(source, tmp_path / "b.nc", keepbits=3, compression="auto"))["v"]
