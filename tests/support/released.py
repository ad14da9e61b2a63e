"""What the files in tests/data/released hold, and a description of the public interface.

`tests/data/released/write.py` runs this with the released code, and the tests with today's.
"""

import inspect
import re
import tarfile
from importlib import import_module
from pathlib import Path

import numpy as np

import chunkwright as cw
from support.command import run

FROZEN = Path(__file__).resolve().parents[1] / "data" / "released"

OLD = np.arange(24 * 10, dtype="f4").reshape(24, 10)
NEW = np.concatenate([-OLD, OLD[:6] + 0.5])
RECHUNK = {"chunks": (24, 2), "threads": 1}


def frame(step):
    return {
        "step": step,
        "energy": 0 if step == 0 else step / 4,
        "count": None if step % 3 == 0 else step,
        "note": f"é{step}" * step,
        "never": None,
        "small": step / 8,
        "atoms": {"position": np.full((4, 3), step, "f4")},
    }


def item(row):
    return {
        "audio": np.arange(row % 5, dtype="f4") + row,
        "image": np.full((2, 3), row, "u1"),
        "label": row,
        "caption": f"clip é{row}",
    }


def awkward_item(row):
    words = [["a", "bc"], [f"d{row}"]]
    return {"maybe": None if row % 2 else row, "words": words, "raw/bytes": b"x\0" * row}


def unpack(name, folder):
    """The folder that holds the contents of one frozen archive."""
    with tarfile.open(FROZEN / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def interface(folder):
    """Each public name with its parameters, each error with its bases, each command's flags."""
    path = folder / "a.h5"
    with cw.Log(path) as log:
        log.append({"x": [1.0, 2.0]})
    described = {}
    with cw.open(path) as file, cw.read_log(path) as reader:
        report = cw.rechunk(path, folder / "b.h5")
        plan = cw.plan(cw.Schema({"t": 100, "x": 100}, {"v": (("t", "x"), "f4")}), reads=["t"])
        with cw.pack([{"x": 1}], folder / "c.h5") as dataset:
            objects = {
                "File": file,
                "Group": file["log"],
                "Array": file["log/x"],
                "attrs": file.attrs,
                "Log": log,
                "read_log()": reader,
                "read_log()[]": reader["x"],
                "rechunk()": report,
                "rechunk().arrays[]": report.arrays[0],
                "verify()": cw.verify(path),
                "Plan": plan,
                "Dataset": dataset,
            }
            for label, value in objects.items():
                described |= _members(label, value)
            for label in ("rechunk()", "verify()", "Plan"):
                described[f"{label} as JSON"] = list(objects[label].to_dict())
    modules = ("errors", "sources", "integrations.xarray")
    modules += ("integrations.bluesky", "integrations.torch")
    for module in (cw, *(import_module(f"chunkwright.{name}") for name in modules)):
        for name in module.__all__:
            label, value = f"{module.__name__}.{name}", getattr(module, name)
            if isinstance(value, type) and issubclass(value, Exception):
                described[label] = [base.__name__ for base in value.__mro__]
            elif value in (cw.File, cw.Group, cw.Array, cw.Plan):  # Users do not construct them.
                described[label] = None
            else:
                described[label] = _parameters(value)
                if isinstance(value, type) and module is not cw:
                    described |= _members(label, value)
    for command in ("inspect", "plan", "rechunk", "verify", "recover", "demo"):
        flags = re.findall(r"^  (?:-\w, )?(--[\w-]+)", run(command, "--help").stdout, re.MULTILINE)
        described[f"chunkwright {command}"] = flags
    return described


def _members(label, value):
    names = (name for name in dir(value) if not name.startswith("_"))
    members = {name: inspect.getattr_static(value, name, None) for name in names}
    return {
        f"{label}.{name}": _parameters(member) if inspect.isfunction(member) else None
        for name, member in members.items()
    }


def _parameters(value):
    if not callable(value):
        return None
    return {
        name: [each.kind.name, None if each.default is each.empty else _default(each.default)]
        for name, each in inspect.signature(value).parameters.items()
    }


def _default(value):
    plain = value is None or isinstance(value, str | int | float | tuple)
    return repr(value) if plain else type(value).__name__
