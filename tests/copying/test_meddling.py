"""Another program changes sources and targets between our steps. Right data, or a refusal."""

import itertools
import os
import random
import shutil
from contextlib import contextmanager, suppress

import h5py
import netCDF4
import numpy as np
import pytest
import zarr

import chunkwright as cw
from chunkwright.copying import rechunk
from chunkwright.copying.execution import Execution
from chunkwright.errors import BusyError
from chunkwright.system import disk

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:no chunks change")

ROUNDS = 1
"""Raise it for a longer search."""

DEEDS = ("rewrite", "backdate", "append", "replace", "rename", "delete")
MOMENTS = {
    "planning": [(rechunk, "plan_copy")],
    "copying": [(Execution, "done")],
    "syncing": [(disk, "sync"), (disk, "sync_tree")],
}


def write(path, values):
    """Two arrays, so that a copy can be caught between them."""
    if path.suffix in (".nc", ".cdf"):
        format = "NETCDF4" if path.suffix == ".nc" else "NETCDF3_CLASSIC"
        with netCDF4.Dataset(path, "w", format=format) as file:
            file.createDimension("t", None)
            for name in "ab":
                file.createVariable(name, "f8", "t")[:] = values
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["a"], file["b"] = values, values
    elif path.suffix == ".zip":
        write(folder := path.with_suffix(".unzipped"), values)
        shutil.make_archive(path.with_suffix(""), "zip", folder)
        shutil.rmtree(folder)
    else:
        group = zarr.open_group(path, mode="w")
        for name in "ab":
            group.create_array(name, data=values, chunks=(8,), dimension_names=["t"])


def read(path):
    if path.suffix == ".zarr":
        return [zarr.open_array(path / name, mode="r")[:].tolist() for name in "ab"]
    with h5py.File(path) as file:
        return [file[name][:].tolist() for name in "ab"]


def contents(path):
    if path.is_dir():
        return {each.name: contents(each) for each in path.iterdir()}
    return path.read_bytes() if path.exists() else None


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


class World:
    """The files, and the values that the other program last gave each."""

    def __init__(self, folder, kind):
        self.folder, self.values, self.versions = folder, {}, itertools.count(100, 100)
        self.options = {"chunks": (2,)}
        suffix = {"link": ".h5", "virtual": ".h5", "join": ".cdf"}.get(kind, kind)
        self.parts = [folder / f"part{n}{suffix}" for n in range(1 + (kind == "join"))]
        for part in self.parts:
            self.do("replace", part)
        self.source = self.parts[0]
        if kind == "join":
            self.source, self.options["concat"] = self.parts, "t"
        elif kind in ("link", "virtual"):
            self.source, self.options["follow_links"] = folder / "front.h5", True
            with h5py.File(folder / "middle.h5", "w") as file:
                file["data"] = h5py.ExternalLink("part0.h5", "/")
            with h5py.File(self.source, "w") as file:
                for name in "ab":
                    if kind == "link":
                        file[name] = h5py.ExternalLink("middle.h5", f"/data/{name}")
                    else:
                        layout = h5py.VirtualLayout((6,), "f8")
                        layout[:] = h5py.VirtualSource("middle.h5", f"/data/{name}", (6,))
                        file.create_virtual_dataset(name, layout)

    def do(self, deed, path):
        if deed in ("rename", "delete"):
            remove(away := path.with_name(f"away{path.suffix}"))
            if path.exists():
                path.rename(away) if deed == "rename" else remove(path)
            return
        values = np.arange(9.0 if deed == "append" else 6.0) + next(self.versions)
        write(fresh := path.with_name(f"fresh{path.suffix}"), values)
        self.values[path] = values.tolist()
        if deed == "replace" or not path.exists():
            remove(path)
            fresh.rename(path)
            return
        for new in [each for each in (fresh, *fresh.rglob("*")) if each.is_file()]:
            old = path / new.relative_to(fresh)
            was = old.stat() if old.exists() else None
            old.parent.mkdir(parents=True, exist_ok=True)
            old.write_bytes(new.read_bytes())
            if was and deed == "backdate":
                os.utime(old, ns=(was.st_atime_ns, was.st_mtime_ns))
        remove(fresh)

    def copy(self, target, **options):
        cw.rechunk(self.source, target, overwrite=True, threads=1, **self.options, **options)

    def expected(self):
        return [[value for part in self.parts for value in self.values[part]]] * 2


@contextmanager
def at(moment, act):
    """Call `act` once, when a job has just taken that step."""
    pending = [act]

    def followed(step):
        def take(*arguments, **options):
            result = step(*arguments, **options)
            while pending:
                pending.pop()()
            return result

        return take

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in MOMENTS[moment]:
            patch.setattr(owner, name, followed(getattr(owner, name)))
        yield
    assert not pending


def interrupt():
    raise KeyboardInterrupt


def meddle_in_a_copy(world, target, victim, deed, moment):
    left = []

    def act():
        world.do(deed, victim)
        left.append(contents(target))

    if victim not in world.parts and deed in ("rename", "delete") and moment != "planning":
        with at(moment, act):
            world.copy(target)  # Nothing is in the way.
        assert read(target) == world.expected()
        return
    with at(moment, act), pytest.raises(BusyError, match=r"changed|created"):
        world.copy(target)
    assert [contents(target)] == left


def meddle_before_a_resume(world, target, victim, deed):
    before = contents(target)
    with at("copying", interrupt), pytest.raises(KeyboardInterrupt):
        world.copy(target, resume=True)
    if victim not in world.parts:
        world.do(deed, victim)
        world.copy(target, resume=True)
        assert read(target) == world.expected()
        return
    world.do(deed, victim)
    with pytest.raises(cw.Error, match="source has changed" if victim.exists() else None):
        world.copy(target, resume=True)
    assert contents(target) == before


@pytest.mark.parametrize("kind", [".cdf", ".nc", ".h5", ".zarr", ".zip", "link", "virtual", "join"])
@pytest.mark.filterwarnings("ignore:left out these links")  # Planning precedes a refused resume.
def test_a_copy_is_right_or_refused(kind, tmp_path):
    choice, world = random.Random(kind).choice, World(tmp_path, kind)
    for deed in DEEDS * ROUNDS:
        moment = choice([*MOMENTS, "resuming"])
        suffix = ".zarr" if moment == "resuming" else choice([".h5", ".nc", ".zarr"])
        target = tmp_path / f"copy{suffix}"
        victim = choice([*world.parts, *world.parts, target])
        if victim == target and deed in ("rename", "delete"):
            world.do("replace", target)
        if moment == "resuming":
            meddle_before_a_resume(world, target, victim, deed)
        else:
            meddle_in_a_copy(world, target, victim, deed, moment)
        if victim != target:
            world.do("replace", victim)
        world.copy(target)
        assert read(target) == world.expected()
        assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("kind", [".cdf", ".nc", ".h5", ".zarr"])
@pytest.mark.parametrize("deed", ["append", "replace", "delete"])
def test_a_copy_in_place_never_undoes_a_change(kind, deed, tmp_path):
    world = World(tmp_path, kind)
    meddle_in_a_copy(world, world.source, world.source, deed, "syncing")


@pytest.mark.parametrize("name", ["new.h5", "new.nc", "new.zarr"])
@pytest.mark.parametrize("existed", [False, True])
def test_mode_w_replaces_only_what_it_found(name, existed, tmp_path):
    world, path = World(tmp_path, ".h5"), tmp_path / name
    if existed:
        world.do("replace", path)
    with pytest.raises(BusyError, match="another program"), cw.open(path, "w") as file:
        file.attrs["ours"] = 1
        world.do("append", path)
    assert read(path) == [world.values[path]] * 2


@pytest.mark.parametrize("kind", [".nc", ".h5", ".zarr"])
def test_an_open_writer_commits_to_its_own_file_or_refuses(kind, tmp_path):
    random_steps, deeds = random.Random(kind), ["replace", "rename", "swap", "delete"]
    if kind == ".zarr":
        deeds.append("grow")  # A lock keeps other programs out of an HDF5 file.
    for number, deed in enumerate(deeds * ROUNDS * 2):
        (folder := tmp_path / str(number)).mkdir()
        world = World(folder, kind)
        path, away = world.source, folder / f"away{kind}"
        held = committed = world.values[path]
        left = None
        steps = ["write", "commit"] * 2
        steps.insert(random_steps.randrange(len(steps)), "meddle")
        with suppress(cw.Error), cw.open(path, "r+") as file:
            for step in steps:
                if step == "write":
                    file["a"][...] = held = [value + 1 for value in held]
                elif step == "commit":
                    file.commit()
                    committed = held
                    assert deed not in ("replace", "delete") or left is None
                else:
                    left = meddle_with_a_writer(world, deed)
        assert left is not None
        if deed == "grow":
            assert read(path) == [committed, left]
            continue
        assert [contents(path)] == left
        if away.exists():
            with cw.open(away) as moved:
                assert moved["a"][...].tolist() == committed


def meddle_with_a_writer(world, deed):
    """What the other program must find again."""
    if deed == "grow":
        array = zarr.open_array(world.source / "b", mode="r+")
        array.append(np.ones(3))
        return array[:].tolist()
    for each in ("rename", "replace") if deed == "swap" else (deed,):
        world.do(each, world.source)
    return [contents(world.source)]
