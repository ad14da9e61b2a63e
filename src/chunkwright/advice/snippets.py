"""A plan as code to paste into other tools."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from chunkwright.model.messages import printable
from chunkwright.planning.planner import ArrayPlan

_MOST_STATEMENTS = 8
_MOST_NAMES = 100
_NCCOPY_LEAST_NBYTES = 8192
"""nccopy ignores a smaller chunk, without a word, unless its -M says otherwise."""

_H5PY_FILTERS = {
    **dict.fromkeys(["gzip", "auto"], "compression='gzip', shuffle=True"),
    "lzf": "compression='lzf', shuffle=True",
    "szip": "compression='szip'",
    "zstd": "shuffle=True, **hdf5plugin.Zstd()",
    "lz4": "shuffle=True, **hdf5plugin.LZ4()",
    "bzip2": "**hdf5plugin.BZip2()",
    "blosc": "**hdf5plugin.Blosc()",
    "bitshuffle": "**hdf5plugin.Bitshuffle()",
}


class Origin(NamedTuple):
    """The file that a plan was made from."""

    location: str
    format: str


def snippets(arrays: Sequence[ArrayPlan], format: str, origin: Origin | None) -> dict[str, str]:
    """Code that applies a plan, by the tool that it is for."""
    data = [each for each in arrays if not each._variable.index]
    if not data:
        return {}
    return {"xarray": _xarray(data, format), "h5py": _h5py(data), "nccopy": _nccopy(data, origin)}


def shell_word(text: str) -> str:
    """Quote `text` so that it pastes into a shell, even if it holds what cannot be shown."""
    if printable(text) == text:
        return shlex.quote(text)
    octets = text.encode(errors="surrogateescape")
    shown = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in octets)
    return f"$'{''.join(shown)}'"


def shell_path(path: str) -> str:
    """A path that no command takes for an option."""
    return shell_word(f"./{path}" if path.startswith("-") else path)


def _left_out(count: int) -> list[str]:
    return [f"# Smaller arrays left out: {count:,}. The JSON form has their chunks."] * (count > 0)


def _xarray(arrays: Sequence[ArrayPlan], format: str) -> str:
    alike: dict[str, list[str]] = {}
    for each in arrays[:_MOST_NAMES]:
        alike.setdefault(_encoding(each, format), []).append(each._variable.name)
    shown = list(alike.items())[:_MOST_STATEMENTS]
    lines = []
    if any("/" in name.strip("/") for _, names in shown for name in names):
        lines.append("# The file has groups, so ds is from xr.open_datatree.")
    for settings, names in shown:
        lines += [f"for name in {names}:", f"    ds[name].encoding.update({settings})"]
    if format.startswith("zarr"):
        lines.append("# With dask, give to_zarr align_chunks=True.")
    return "\n".join(lines + _left_out(len(arrays) - sum(len(names) for _, names in shown)))


def _encoding(array: ArrayPlan, format: str) -> str:
    if format.startswith("zarr"):
        sharded = array.shards or array._variable.spec.shards
        return f"chunks={array.chunks}" + (f", shards={array.shards}" if sharded else "")
    # xarray drops chunksizes, without a word, unless original_shape is the variable's.
    return f"chunksizes={array.chunks}, contiguous=False, original_shape=ds[name].shape"


def _h5py(arrays: Sequence[ArrayPlan]) -> str:
    shown = arrays[:_MOST_STATEMENTS]
    plugins = any("hdf5plugin" in _H5PY_FILTERS.get(each._variable.codec, "") for each in shown)
    lines = ["import hdf5plugin"] * plugins + [_create_dataset(each) for each in shown]
    return "\n".join(lines + _left_out(len(arrays) - len(shown)))


def _create_dataset(array: ArrayPlan) -> str:
    variable = array._variable
    spec = variable.spec
    dtype = spec.dtype
    spelled = dtype.descr if dtype.names else dtype.name if dtype.kind in "biufc" else dtype.str
    spelled = "int64" if dtype.kind in "mM" else spelled
    words = [
        repr("data" if variable.name == "/" else variable.name),
        f"shape={spec.shape}",
        f"dtype={'h5py.string_dtype()' if dtype.kind in 'OTU' else repr(spelled)}",
        f"chunks={array.chunks}",
    ]
    if spec.maxshape != spec.shape or 0 in spec.shape:
        limits = tuple(limit or None for limit in spec.maxshape)
        words.append(f"maxshape={limits}")
    if variable.codec in _H5PY_FILTERS and dtype.kind not in "OTU":
        words.append(_H5PY_FILTERS[variable.codec])
    return f"f.create_dataset({', '.join(words)})"


def _nccopy(arrays: Sequence[ArrayPlan], origin: Origin | None) -> str:
    """The nccopy command: by dimension if that says it all, and else by variable."""
    # nccopy refuses a chunk that is longer than the data, even along an unlimited dimension.
    cut = {
        each._variable: tuple(map(min, each.chunks, each._variable.spec.shape))
        for each in arrays
        if each._variable.nbytes
    }
    pairs = [
        pair for each, chunks in cut.items() for pair in zip(each.spec.dims, chunks, strict=True)
    ]
    by_dim, left_out = dict(pairs), 0
    simple = all(re.fullmatch(r"[\w.-]+", str(dim or "")) and by_dim[dim] == n for dim, n in pairs)
    if pairs and simple and not any("/" in each.name for each in cut):
        specs = [",".join(f"{dim}/{length}" for dim, length in by_dim.items())]
    else:
        specs = [f"{each.name}:{','.join(map(str, chunks))}" for each, chunks in cut.items()]
        specs, left_out = specs[:_MOST_NAMES], len(specs) - _MOST_NAMES
    # nccopy would make netCDF of any other format, without what other libraries keep in it.
    if origin is None or not origin.format.startswith("netcdf"):
        origin = Origin("in.nc", "netcdf3")
    small = any(each.nbytes_of(chunks) < _NCCOPY_LEAST_NBYTES for each, chunks in cut.items())
    words = [
        "nccopy",
        *["-k nc4"] * (origin.format == "netcdf3"),
        *["-M 1"] * small,
        *(f"-c {shell_word(spec)}" for spec in specs),
        shell_path(origin.location),
        "out.nc",
    ]
    return "\n".join([" ".join(words), *_left_out(left_out)])
