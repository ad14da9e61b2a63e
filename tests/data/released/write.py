"""Write the files of this folder. It runs only with commit b67518a; see README.md."""

import hashlib
import itertools
import json
import os
import shutil
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import netCDF4
import numpy as np
from chunkwright.stores import disk, s3
from obstore.store import S3Store
from support import released
from support.released import FROZEN, NEW, OLD, RECHUNK

import chunkwright as cw
from chunkwright.formats.zarr import uploads

DISK_STEPS = ("create", "write", "write_file", "truncate", "rename", "rename_new", "remove", "sync")


def killed(work, step, owner=disk, names=DISK_STEPS):
    """Run `work` in a child that dies before its `step`th change. False if it finished first."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 9)
        return status == 9
    count = itertools.count()

    def dying(real):
        return lambda *args, **kw: real(*args, **kw) if next(count) < step else os._exit(9)

    for name in names:
        setattr(owner, name, dying(getattr(owner, name)))
    work()
    os._exit(0)


def in_child(work):
    """Threads and connections do not survive a fork, so the parent starts none."""
    killed(work, 0, names=())


def digest(folder):
    """Random tokens make equal states differ, so only names and sizes count, and data."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    state = [
        (str(path.relative_to(folder)), path.stat().st_size, path.read_bytes())
        if path.suffix in (".h5", ".nc")
        else (str(path.relative_to(folder)), path.stat().st_size)
        for path in files
    ]
    return hashlib.sha256(repr(state).encode()).digest()


def each_kill(top, name, prepare, work, outcome):
    """Keep each distinct state that a kill leaves, with what this release makes of it."""
    seen = set()
    for step in itertools.count():
        folder = top / f"{name}-{step}"
        folder.mkdir()
        in_child(partial(prepare, folder / name))
        if not killed(partial(work, folder / name), step):
            shutil.rmtree(folder)
            return
        if (state := digest(folder)) in seen:
            shutil.rmtree(folder)
            continue
        seen.add(state)
        folder.rename(f"{folder}-{read_a_copy(folder, name, outcome)}")


def read_a_copy(folder, name, outcome):
    with tempfile.TemporaryDirectory() as trial:
        shutil.copytree(folder, trial, dirs_exist_ok=True)
        result = Path(trial, "outcome")
        in_child(lambda: result.write_text(outcome(Path(trial, name))))
        return result.read_text()


def old_file(path):
    with cw.open(path, "x", zarr_format=2 if path.stem == "two" else 3) as file:
        options = {"chunks": (12, 10), "compression": "gzip"}
        file.create_array("v", OLD, dims=("t", "x"), maxshape=(None, 10), **options)
        file.create_array("gone", [1, 2, 3], dims=("y",))
        file.attrs["state"] = "old"


def update(path):
    with cw.open(path, "r+", threads=1) as file:
        file["v"].resize(NEW.shape)
        file["v"][...] = NEW
        del file["gone"]
        file.create_array("added", [4, 5], dims=("z",))
        file.attrs["state"] = "new"


def state_of(path):
    with cw.open(path) as file:
        return file.attrs["state"]


def write_log(path, steps=range(7), **options):
    with cw.Log(path, dtypes={"small": "f4"}, commit_seconds=None, threads=1, **options) as log:
        log.extend(map(released.frame, steps))


def frames_of(path):
    with cw.read_log(path) as log:
        return str(log.frames)


def commits(top):
    for name in ("a.h5", "a.nc", "two.zarr", "three.zarr"):
        each_kill(top, name, old_file, update, state_of)


def killed_logs(top):
    each_kill(top, "log.h5", write_log, lambda path: write_log(path, range(7, 9)), frames_of)


def logs(top):
    write_log(top / "plain.h5")
    write_log(top / "gzip.h5", compression="gzip:4", reads="columns")
    write_log(top / "two.zarr", zarr_format=2)
    write_log(top / "three.zarr", compression="zstd")


def packs(top):
    items = [released.item(row) for row in range(12)]
    cw.pack(items, top / "flat.h5", user_attrs={"split": "train"}, info={"by": 1})
    cw.pack(items, top / "zstd.h5", compression="zstd")
    cw.pack(items, top / "padded.h5", ragged="padded")
    cw.pack(items, top / "shuffled.h5", shuffle=True, seed=3)
    cw.pack([tuple(each.values()) for each in items], top / "tuples.h5")
    cw.pack(map(released.awkward_item, range(5)), top / "awkward.h5")


def conversions(top):
    with netCDF4.Dataset(top / "source.nc", "w") as file:
        file.createDimension("time", None)
        file.createDimension("x", 10)
        file.setncatts({"title": "é", "level": np.int16(3), "range": np.array([1, 2], "u1")})
        packed = file.createVariable("packed", "i2", ("time", "x"), fill_value=-1)
        packed[:] = OLD
        packed.scale_factor = np.float32(0.1)
        field = file.createGroup("inner").createVariable("field", "f4", ("time", "x"))
        field[:] = OLD
        field.missing_value = np.array([np.nan, -9], "f4")
        sky = file.createEnumType("u1", "sky_t", {"clear": 0, "cloud": 1})
        file.createVariable("sky", sky, ("x",))[:] = np.arange(10) % 2
        file.createVariable("name", str, ("x",), fill_value="none")[0] = "first"
    cw.rechunk(top / "source.nc", top / "two.zarr", zarr_format=2)
    cw.rechunk(top / "source.nc", top / "three.zarr")


def resumes(top):
    in_child(lambda: old_file(top / "source.nc"))
    for format in (2, 3):
        target, unfinished = top / f"out{format}.zarr", top / f".out{format}.zarr.cw-new"
        job = partial(cw.rechunk, top / "source.nc", target, zarr_format=format, **RECHUNK)
        for step in itertools.count():
            shutil.rmtree(unfinished, ignore_errors=True)
            assert killed(job, step)
            if sum(path.is_file() for path in (unfinished / "v").rglob("[0-9]*")) == 2:
                break


def s3_uploads(top):
    """The objects that a job leaves under its prefix when it is killed in each state."""
    in_child(lambda: old_file(top / "old.nc"))
    in_child(lambda: (shutil.copy(top / "old.nc", top / "source.nc"), update(top / "source.nc")))
    stops = {
        "direct": (uploads.Upload, "commit"),
        "aside": (uploads.Upload, "commit"),
        "replacing": (s3.Bucket, "copy_from"),
    }
    for state, (owner, name) in stops.items():
        url = f"s3://tests/{state}"

        def job(source="source.nc", url=url):
            cw.rechunk(top / source, url, overwrite=True, **RECHUNK)

        def download(url=url, state=state):
            store = S3Store.from_url(url, client_options={"allow_http": True})
            for key in (entry["path"] for page in store.list() for entry in page):
                (top / state / key).parent.mkdir(parents=True, exist_ok=True)
                (top / state / key).write_bytes(store.get(key).bytes())

        uploads.socket.gethostname = lambda: "elsewhere"
        if state != "direct":
            in_child(lambda: job("old.nc"))
        assert killed(job, state == "replacing", owner, [name])
        in_child(download)
    (top / "old.nc").unlink()


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def freeze(write):
    with tempfile.TemporaryDirectory() as top:
        forks = write in (commits, killed_logs, resumes, s3_uploads)
        write(Path(top)) if forks else in_child(lambda: write(Path(top)))
        with tarfile.open(FROZEN / f"{write.__name__}.tar.xz", "w:xz") as archive:
            for path in sorted(Path(top).iterdir()):
                archive.add(path, path.name, filter=anonymous)


if __name__ == "__main__":
    for each in (logs, killed_logs, packs, conversions, commits, resumes, s3_uploads):
        freeze(each)
    with tempfile.TemporaryDirectory() as folder:
        lines = (
            f"{json.dumps(name)}: {json.dumps(value)}"
            for name, value in released.interface(Path(folder)).items()
        )
        (FROZEN / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
