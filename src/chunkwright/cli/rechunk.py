"""Copy a file into new chunks, compression or format. The copy appears whole or not at all.

For example: chunkwright rechunk maps.nc series.nc --read time
"""

import argparse

from chunkwright.cli import shape_options, source_options
from chunkwright.cli.output import show

_AS_GIVEN = (
    *("chunks", "shards", "compression", "zarr_format", "overwrite", "verify"),
    *("dry_run", "resume", "memory", "threads", "scratch", "executor", "progress"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SRC", help="a file, a Zarr store or an s3:// URL")
    add("target", metavar="DST", help="*.zarr and s3:// are Zarr, *.nc is netCDF-4, others HDF5")
    add("--chunks", metavar="SHAPE", help="such as time=-1,lat=10 or 100x10x10; -1 is a whole axis")
    shape_options.configure(parser)
    source_options.configure(parser)

    add = parser.add_argument_group("the copy").add_argument
    add("--compression", default="keep", metavar="CODEC", help="such as gzip:4, zstd or none")
    add("--shards", metavar="SHAPE", help="for Zarr 3: as --chunks, or a size, auto or none")
    add("--zarr-format", type=int, choices=(2, 3), help="default: 3, or 2 if the source needs it")
    add("--overwrite", action="store_true", help="replace DST, which may be the source")
    add("--verify", action="store_true", help="compare the copy with the source before it appears")

    add = parser.add_argument_group("the run").add_argument
    add("--dry-run", action="store_true", help="print the plan, and write nothing")
    add("--memory", metavar="SIZE", help="for the whole process (default: half of what is free)")
    add("--threads", type=int, metavar="N", help="default: every core that is allowed")
    add("--scratch", metavar="DIR", help="for two passes (default: the folder of DST)")
    add("--scheduler", dest="executor", metavar="URL", help="run on this Dask cluster")
    add("--resume", action="store_true", help="go on with a killed rechunk to Zarr")
    add("--no-progress", dest="progress", action="store_false", help="show no progress bar")


def run(arguments: argparse.Namespace) -> int:
    from chunkwright.copying import rechunk

    options = shape_options.options(arguments)
    request = rechunk.copy_request(
        arguments.sources,
        arguments.target,
        arrays=options.pop("arrays", None),
        plan_options=options | source_options.options(arguments),
        whole_process=True,
        **{name: getattr(arguments, name) for name in _AS_GIVEN},
    )
    show(rechunk.run(request), as_json=arguments.json)
    return 0
