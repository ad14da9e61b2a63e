"""Files of formats that we do not read, named by their first bytes, each with a way out."""

import re
from collections.abc import Collection

from chunkwright.errors import FormatError

HEAD_NBYTES = 512

_SAVE = "and store its values with create_array(name, data=...)."
_UNPACK = "Unpack it with `{}`, and name what comes out."
_GRIB = "Convert it to netCDF first, with `cdo -f nc4 copy` or ecCodes' `grib_to_netcdf`."
_TIFF = f"Convert it with `gdal_translate -of netCDF`, or read it with tifffile {_SAVE}"
_TABLE = "Read it with pandas or pyarrow, and give its rows to chunkwright.pack."
_FETCH = (
    "A server may have sent it in place of the data: read it, and check the URL and your login."
)
_BULLETIN = rb"(?:[\x01\r\n -~]{0,100}\n)?"
"""Weather services put a few lines of text before a message."""
_SPACE = rb"(?:\xef\xbb\xbf)?\s*"

_FORMATS = (
    (
        rb"\x0e\x03\x13\x01",
        "an HDF4 file",
        "Convert it to HDF5 first, with `h4toh5` or `h4tonccf`.",
    ),
    (_BULLETIN + rb"GRIB...\x01", "a GRIB 1 file", _GRIB),
    (_BULLETIN + rb"GRIB...\x02", "a GRIB 2 file", _GRIB),
    (rb"GRIB", "a GRIB file", _GRIB),
    (_BULLETIN + rb"BUFR", "a BUFR file", f"Read it with ecCodes {_SAVE}"),
    (rb"II\*\0|MM\0\*", "a TIFF image", _TIFF),
    (rb"II\+\0|MM\0\+", "a BigTIFF image", _TIFF),
    (rb"\x93NUMPY", "a NumPy .npy file", f"Open it with numpy.load(path, mmap_mode='r') {_SAVE}"),
    (rb"SIMPLE  =", "a FITS file", f"Read it with astropy.io.fits {_SAVE}"),
    (rb"MATLAB 5", "a MATLAB 5 file", "Save it again with `save -v7.3`, which writes HDF5."),
    (
        rb"\xcd\xf3\0\x01|\xcd\xf2\x60\x02|\0\0\xff\xff\0\0\0\x08",
        "a file of NASA's CDF, which is not netCDF",
        f"Read it with cdflib {_SAVE}",
    ),
    (rb"PAR1", "a Parquet table", _TABLE),
    (rb"ARROW1", "an Arrow table", _TABLE),
    (rb"SQLite format 3", "an SQLite database", _TABLE),
    (rb"\x80[\x02-\x05]", "a Python pickle", f"Load it where it was made, {_SAVE}"),
    (rb"\x89PNG", "a PNG image", f"Read it with Pillow {_SAVE}"),
    (rb"\xff\xd8\xff", "a JPEG image", f"Read it with Pillow {_SAVE}"),
    (rb"\x1f[\x8b\x9d]", "a gzip archive", _UNPACK.format("gunzip")),
    (rb"BZh[1-9]", "a bzip2 archive", _UNPACK.format("bunzip2")),
    (rb"\xfd7zXZ", "an xz archive", _UNPACK.format("unxz")),
    (rb"\x28\xb5\x2f\xfd", "a zstd archive", _UNPACK.format("unzstd")),
    (rb"7z\xbc\xaf", "a 7z archive", _UNPACK.format("7z x")),
    (rb"Rar!\x1a", "a RAR archive", _UNPACK.format("unrar x")),
    (rb".{257}ustar", "a tar archive", _UNPACK.format("tar xf")),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the data with `git lfs pull`."),
    (_SPACE + rb"(?i:<(?:!doctype html|html|head|body))", "an HTML page", _FETCH),
    (_SPACE + rb"<[?!A-Za-z]", "an XML or HTML document", _FETCH),
    (
        _SPACE + rb'[{\[]\s*["{]',
        "JSON text",
        f"If it is part of a Zarr store, name its folder. {_FETCH}",
    ),
    (rb"netcdf \S+ \{", "CDL text, as ncdump prints it", "Make netCDF of it with `ncgen -4`."),
    (
        rb"[\t\r\n -~]+\Z",
        "plain text",
        "Check the path. " + _TABLE.replace("Read it", "If it is CSV, read it"),
    ),
)


def foreign_file(location: str, head: bytes, nbytes: int) -> FormatError:
    """The refusal of a file in which no format of ours was found. `head` is how it starts."""
    if not nbytes:
        return FormatError(
            f"{location!r} is empty (0 bytes). Copy or download it again, or create it with "
            "mode 'w'."
        )
    for pattern, name, remedy in _FORMATS:
        if re.match(pattern, head, re.DOTALL):
            return _named(location, name, remedy)
    return FormatError(
        f"{location!r} is not an HDF5, netCDF or Zarr file: its {nbytes:,} bytes start with "
        f"{head[:8]!r}. Check the path, and which program wrote it."
    )


def foreign_zip(location: str, members: Collection[str]) -> FormatError:
    """The refusal of a zip archive that holds no Zarr store."""
    if members and all(name.endswith(".npy") for name in members):
        return _named(location, "a NumPy .npz archive", f"Open it with numpy.load {_SAVE}")
    return _named(location, "a zip archive that is not a Zarr store", _UNPACK.format("unzip"))


def _named(location: str, name: str, remedy: str) -> FormatError:
    return FormatError(f"{location!r} is {name}. Chunkwright reads HDF5, netCDF and Zarr. {remedy}")
