"""The suffixes by which a file's name tells its format."""

_NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")


def has_netcdf_suffix(location: str) -> bool:
    return location.casefold().endswith(_NETCDF_SUFFIXES)
