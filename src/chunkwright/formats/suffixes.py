"""The suffixes by which a file's name tells its format."""

import os
from collections.abc import Iterable

from chunkwright.errors import OptionError

_NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".hd5", ".nxs", ".nx5", ".nwb", ".h5ad", ".cxi")
_CLASSIC_SUFFIX = ".nc3"
_S3_FILE_SUFFIXES = (*_NETCDF_SUFFIXES, ".h5", ".hdf5", ".he5", ".nxs")
"""Programs rely on any other name on S3 to make a Zarr store, so this list must not grow."""

_FOREIGN = {
    suffix: name
    for name, suffixes in {
        "classic netCDF-3": _CLASSIC_SUFFIX,
        "HDF4": ".h4 .hdf4 .he2 .he4",
        "GRIB": ".grib .grib1 .grib2 .grb .grb1 .grb2",
        "BUFR": ".bufr",
        "TIFF": ".tif .tiff .geotiff .cog",
        "an image": ".png .jpg .jpeg .jp2 .gif .bmp .webp",
        "FITS": ".fits .fts",
        "NIfTI": ".nii",
        "MRC": ".mrc",
        "N5": ".n5",
        "NumPy's format": ".npy .npz",
        "Parquet": ".parquet .pq",
        "Arrow": ".arrow .feather",
        "safetensors": ".safetensors",
        "a pickle": ".pkl .pickle .pt .pth",
        "SQLite": ".sqlite .sqlite3 .gpkg",
        "a spreadsheet": ".xls .xlsx .ods",
        "text": ".csv .tsv .txt .json .geojson .xml .ncml .cdl .yaml .yml .html",
        "an archive": ".gz .tgz .bz2 .xz .zst .tar .7z .rar",
    }.items()
    for suffix in suffixes.split()
}


def has_netcdf_suffix(location: str) -> bool:
    return location.casefold().endswith(_NETCDF_SUFFIXES)


def has_known_suffix(location: str) -> bool:
    """Whether a file is named as HDF5 or netCDF files usually are."""
    return location.casefold().endswith((*_NETCDF_SUFFIXES, *_HDF5_SUFFIXES, _CLASSIC_SUFFIX))


def names_remote_file(location: str) -> bool:
    """Whether a URL at which nothing lies yet is to be one file, and not a Zarr store."""
    if location.startswith("s3://"):
        return location.casefold().endswith(_S3_FILE_SUFFIXES)
    return "://" in location and has_known_suffix(location)


def with_suffix(name: str, suffix: str) -> str:
    """Replace the suffix that tells a name's format. Any other, as in "run.001", is part of it."""
    if not suffix.strip(".") or "/" in suffix:
        raise OptionError(f"suffix={suffix!r} is not understood. Give one such as .zarr or .nc.")
    for last in (".zip", ".zarr"):
        name = name[: -len(last)] if name.casefold().endswith(last) else name
    stem = os.path.splitext(name)[0] if has_known_suffix(name) else name
    return f"{stem}.{suffix.removeprefix('.')}"


def refuse_foreign_suffix(target: str, sources: Iterable[str] = ()) -> None:
    """Refuse to write HDF5 under a name that promises another format.

    A source that has the same suffix shows that its owner means something else by it.
    """
    stem, suffix = os.path.splitext(target)
    if (name := _FOREIGN.get(suffix := suffix.casefold())) is None:
        return
    if suffix == _CLASSIC_SUFFIX or not any(each.casefold().endswith(suffix) for each in sources):
        raise OptionError(
            f"cannot write {target!r}: {suffix} stands for {name}, which Chunkwright does not "
            f"write. End the name in .nc for netCDF-4, .h5 for HDF5 or .zarr for Zarr, as in "
            f"{os.path.basename(stem) + ('' if has_known_suffix(stem) else '.nc')!r}."
        )
