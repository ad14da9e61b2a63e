"""Copy a file into new chunks, compression or format. The copy appears whole or not at all.

For example: chunkwright rechunk maps.nc series.nc --read time
"""

import argparse

from chunkwright.cli import shape_options, source_options
from chunkwright.cli.output import show, tell
from chunkwright.errors import OptionError

_AS_GIVEN = (
    *("chunks", "shards", "compression", "preset", "zarr_format", "overwrite", "verify"),
    *("dry_run", "resume", "memory", "threads", "scratch", "executor", "progress"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.usage = "%(prog)s SRC... DST [options]\n       %(prog)s SRC... --into FOLDER [options]"
    add(
        "locations",
        nargs="+",
        metavar="SRC... DST",
        help="files, Zarr stores, URLs or quoted patterns, and last the copy: *.zarr is Zarr, *.nc "
        "is netCDF-4, and *.h5 or another suffix is HDF5",
    )
    add("--chunks", metavar="SHAPE", help="such as time=-1,lat=10 or 100x10x10; -1 is a whole axis")
    shape_options.configure(parser)
    source_options.configure(parser)
    source_options.configure_limits(parser, "round floats, so that they compress better")

    add = parser.add_argument_group("the copy").add_argument
    add(
        "--compression",
        default="keep",
        metavar="CODEC",
        help="such as gzip:4, zstd or none; auto, auto:small and auto:fast choose from the data "
        "(default: kept, or auto from another format to Zarr)",
    )
    add("--preset", metavar="NAME", help="cmip7: pack a netCDF-4 copy by the rules of CMIP7")
    add("--shards", metavar="SHAPE", help="for Zarr 3: as --chunks, or a size, auto or none")
    add("--zarr-format", type=int, choices=(2, 3), help="default: 3, or 2 if the source needs it")
    add("--overwrite", action="store_true", help="replace DST, which may be the source")
    add("--verify", action="store_true", help="compare the copy with the source before it appears")

    add = parser.add_argument_group("each source to a copy of its own").add_argument
    add("--into", metavar="FOLDER", help="mirror the sources' tree there; give no DST")
    add("--suffix", metavar=".EXT", help="of the copies, such as .zarr (default: each source's)")

    add = parser.add_argument_group("the run").add_argument
    add("--dry-run", action="store_true", help="print the plan, and write nothing")
    add("--memory", metavar="SIZE", help="for the whole process (default: half of what is free)")
    add("--threads", type=int, metavar="N", help="default: one for each core, up to 16")
    add("--scratch", metavar="DIR", help="or a URL, for two passes (default: beside DST)")
    add("--scheduler", dest="executor", metavar="URL", help="run on this Dask cluster")
    add("--resume", action="store_true", help="go on with a killed rechunk to Zarr, or --into")
    add("--no-progress", dest="progress", action="store_false", help="show no progress bar")


def run(arguments: argparse.Namespace) -> int:
    from chunkwright.copying import rechunk

    options = shape_options.options(arguments)
    written = arguments.into or arguments.locations[-1], arguments.scratch
    keywords = {name: getattr(arguments, name) for name in _AS_GIVEN} | {
        "arrays": options.pop("arrays", None),
        "plan_options": options | source_options.options(arguments, written),
        "whole_process": True,
    }
    if arguments.into is not None:
        batch = rechunk.copy_each(
            arguments.locations,
            arguments.into,
            arguments.suffix,
            lambda failure: tell(f"error: {failure}"),
            **keywords,
        )
        show(batch, as_json=arguments.json)
        return 0 if batch else 1
    *sources, target = arguments.locations
    if not sources:
        raise OptionError(
            "name the copy (DST) after the sources, or a folder for a copy of each (--into). To "
            "work in place, give --into the sources' own folder, and --overwrite."
        )
    if arguments.suffix is not None:
        raise OptionError("--suffix is for --into. Give DST the suffix that you want.")
    show(rechunk.copy_one(sources, target, **keywords), as_json=arguments.json)
    return 0
