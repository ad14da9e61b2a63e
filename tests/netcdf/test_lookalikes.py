"""A file that is described by way of earlier ones gets the description that it gets alone."""

import contextlib
import random
import shutil

import h5py
import netCDF4
import numpy as np
import pytest
from support.corpus import corpus_files

import chunkwright as cw
from chunkwright.engine.routes import open_access
from chunkwright.formats.netcdf.attributes import NetcdfAttributes
from chunkwright.formats.netcdf.catalog import NetcdfCatalog
from chunkwright.model.grid import Box
from chunkwright.views.view import FileView

CHOICES = {
    "steps": (3, 4),
    "written": (3, 1),
    "unlimited": (True, False),
    "dims": (("y", "x"), ("x", "y")),
    "dtype": ("<i2", ">i2", "<u2"),
    "fill": (None, 7, 8),
    "level": (1, 0, 2),
    "chunk": (1, 2),
    "scale": (np.float32(0.5), np.float64(0.5), np.float32(0.25)),
    "names": (["a", "bc"], ["a", "bd"], "a"),
    "history": ("one", "two", "a longer one", "x" * 5000),
    "notes": (0, 12, 45),
    "remade": (None, "units"),
    "text_fill": ("", "a", "b"),
    "flat": (True, False),
    "numbered": (True, False),
}


def write(path, seed, **own):
    values = np.random.default_rng(seed).integers(99, size=(4, 2, 2))
    with netCDF4.Dataset(path, "w") as file:
        file.history = own["history"]
        file.setncatts({f"note_{n}": f"{n * seed}" * 9 for n in range(own["notes"])})
        file.createDimension("time", None if own["unlimited"] else own["steps"])
        file.createDimension("y", 2), file.createDimension("x", 2)
        file.createVariable("time", "f8", ("time",))[:] = seed + np.arange(own["steps"])
        file.createVariable("x", "f4", ("x",))[: 2 * own["flat"]] = values[0, 0, : 2 * own["flat"]]
        file.createVariable("site", str, ("y",), fill_value=own["text_fill"])[0] = str(seed)
        variable = file.createGroup("g").createVariable(
            "v",
            own["dtype"],
            ("time", *own["dims"]),
            fill_value=own["fill"],
            zlib=bool(own["level"]),
            complevel=own["level"],
            chunksizes=(own["chunk"], 2, 2),
            endian="big" if own["dtype"][0] == ">" else "little",
        )
        variable[: own["written"]] = values[: own["written"]]
        variable.setncatts({"units": "K", "scale_factor": own["scale"]})
        variable.setncatts({f"note_{n}": n * seed for n in range(own["notes"])})
        variable.setncattr_string("names", own["names"])
        if own["remade"]:
            variable.delncattr(own["remade"]), variable.setncattr(own["remade"], "K")
    if not own["numbered"]:  # Older libraries name dimensions only by references.
        with h5py.File(path, "a") as file:
            del file["g/v"].attrs["_Netcdf4Coordinates"]


def described(path, kinds=None):
    found = []
    with contextlib.closing(FileView(str(path), kinds=kinds)) as tree:
        for name, kind, link in tree.walk():
            found.append((name, kind, link))
            if kind in ("group", "array"):
                found += [(key, type(v), repr(v)) for key, v in tree.attrs(name).items()]
            if kind == "group":
                found.append(list(tree.dimensions(name).items()))
            if kind == "array":
                backing, spec = tree.backing(name), tree.spec(name)
                corner = Box.whole(tuple(min(length, 4) for length in spec.shape))
                values = open_access(backing).read_box(corner)
                found.append((repr(spec), type(backing), backing.label, repr(backing.layout)))
                found.append(repr(values) if values.dtype.hasobject else values.tobytes())
    return found


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_files_that_differ_in_one_thing(tmp_path, seed):
    chance, kinds = random.Random(seed), {}
    usual = {name: chance.choice(each) if seed else each[0] for name, each in CHOICES.items()}
    usual["numbered"] = seed % 2
    oddities = [{name: v} for name, each in CHOICES.items() for v in each if v is not usual[name]]
    oddities = oddities if seed else oddities[1::4]
    for number, oddity in enumerate([{}, *oddities]):
        write(path := tmp_path / f"{number}.nc", number, **usual | oddity)
        assert described(path, kinds) == described(path), oddity
    assert 1 < len(kinds) <= len(oddities)


@pytest.mark.slow
@pytest.mark.parametrize("path", corpus_files("netcdf"))
def test_the_corpus(path):
    kinds = {}
    assert described(path, kinds) == described(path, kinds) == described(path)


@pytest.mark.filterwarnings("ignore:these attributes differ")
@pytest.mark.parametrize("notes", CHOICES["notes"])
def test_a_join_reads_only_what_differs(tmp_path, monkeypatch, notes):
    usual = {name: each[0] for name, each in CHOICES.items()} | {"notes": notes}
    write(tmp_path / "0.nc", 0, **usual)
    for number in range(1, 6):
        with netCDF4.Dataset(
            shutil.copy(tmp_path / "0.nc", tmp_path / f"{number}.nc"), "a"
        ) as file:
            file["time"][:] += 3 * number
            file.history = str(number) * number
    calls = []
    for owner, name in ((NetcdfCatalog, "__init__"), (NetcdfAttributes, "_read")):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, call=call: calls.append(a[-1]) or call(*a))
    with cw.combine(tmp_path / "*.nc", concat="time") as cube:
        assert cube["time"][:].tolist() == list(range(18))
    assert calls.count("history") >= 6
    assert calls.count("names") < 4 and not any(str(each).endswith("3.nc") for each in calls)


def test_a_damaged_attribute_is_not_taken_from_another_file(tmp_path):
    usual, kinds = {name: each[0] for name, each in CHOICES.items()} | {"notes": 12}, {}
    write(path := tmp_path / "a.nc", 0, **usual)
    described(path, kinds)
    path.write_bytes(path.read_bytes().replace(b"note_11", b"note_99"))
    with pytest.raises(cw.Error, match=r"a\.nc"):
        described(path, kinds)
