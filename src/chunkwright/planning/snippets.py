"""A plan as code to paste into other tools."""

import re
import shlex
from collections.abc import Sequence

from chunkwright.messages import plain
from chunkwright.planning.proposal import ArrayPlan

_MOST_ARRAYS = 8


def snippets(arrays: Sequence[ArrayPlan], format: str, location: str | None) -> dict[str, str]:
    data = [each for each in arrays if not each._subject.index][:_MOST_ARRAYS]
    if not data:
        return {}
    return {
        "xarray": "\n".join(_xarray(each, format) for each in data),
        "h5py": "\n".join(map(_h5py, data)),
        "nccopy": _nccopy(data, location),
    }


def shell_word(text: str) -> str:
    """Quoted so that it pastes into a shell as it is, even if it holds what cannot be shown."""
    if plain(text) == text:
        return shlex.quote(text)
    octets = text.encode(errors="surrogateescape")
    shown = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in octets)
    return f"$'{''.join(shown)}'"


def shell_path(path: str) -> str:
    """A path that no command takes for an option."""
    return shell_word(f"./{path}" if path.startswith("-") else path)


def _xarray(array: ArrayPlan, format: str) -> str:
    if format.startswith("zarr"):
        settings = f"chunks={array.chunks}" + (f", shards={array.shards}" if array.shards else "")
    else:
        settings = f"chunksizes={array.chunks}, contiguous=False"
    return f"ds[{array._subject.name!r}].encoding.update({settings})"


def _h5py(array: ArrayPlan) -> str:
    subject = array._subject
    dtype = subject.dtype
    spelled = dtype.descr if dtype.names else dtype.name if dtype.kind in "biufc" else dtype.str
    words = [
        repr(subject.name),
        f"shape={subject.shape}",
        f"dtype={'h5py.string_dtype()' if dtype.kind in 'OTU' else repr(spelled)}",
        f"chunks={array.chunks}",
    ]
    if subject.maxshape != subject.shape or 0 in subject.shape:
        limits = tuple(limit or None for limit in subject.maxshape)
        words.append(f"maxshape={limits}")
    if subject.codec == "gzip":
        words.append("compression='gzip', shuffle=True")
    return f"f.create_dataset({', '.join(words)})"


def _nccopy(arrays: Sequence[ArrayPlan], location: str | None) -> str:
    """By dimension if that says it all, and else by variable."""
    pairs = [pair for each in arrays for pair in zip(each._subject.dims, each.chunks, strict=True)]
    by_dim = dict(pairs)
    simple = all(dim and re.fullmatch(r"[\w.-]+", dim) and by_dim[dim] == n for dim, n in pairs)
    if simple and not any("/" in each._subject.name for each in arrays):
        specs = [",".join(f"{dim}/{length}" for dim, length in by_dim.items())]
    else:
        specs = [f"{each._subject.name}:{','.join(map(str, each.chunks))}" for each in arrays]
    options = " ".join(f"-c {shell_word(spec)}" for spec in specs)
    return f"nccopy {options} {shell_path(location or 'in.nc')} out.nc"
