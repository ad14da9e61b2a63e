"""Choose chunks for the way a file will be read, and say what they gain. The file is not changed.

For example: chunkwright plan era5.nc --read time --read lat,lon
"""

import argparse

from chunkwright.cli import shape_options, source_options
from chunkwright.cli.output import show, tell


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("locations", nargs="+", metavar="SRC", help=source_options.SOURCES)
    shape_options.configure(parser)
    source_options.configure(parser)
    source_options.configure_limits(parser, "if floats are to be rounded")
    target = parser.add_argument_group("if the data is to be stored in another way")
    target.add_argument("--format", help="hdf5, netcdf4, zarr2 or zarr3")
    target.add_argument("--compression", default="keep", help="such as gzip:4, zstd, none or auto")
    target.add_argument("--shards", help="for Zarr 3: a shape, a size, auto or none")
    proof = parser.add_argument_group("evidence")
    proof.add_argument(
        "--calibrate",
        action="store_true",
        help="take the costs from the reader, this machine, the data and the server that holds it",
    )
    proof.add_argument(
        "--measure",
        action="store_true",
        help="time the reader on a sample of the data, written to TMPDIR in the best few shapes",
    )
    proof.add_argument(
        "--codecs",
        action="store_true",
        help="try codecs on a sample: the size, the speeds and the readers of each",
    )
    proof.add_argument(
        "--plot", metavar="PICTURE", help="draw the trade-off into a .png, .svg or .pdf file"
    )


def run(arguments: argparse.Namespace) -> int:
    from chunkwright.advice.plan import plan

    found = plan(
        arguments.locations,
        **shape_options.options(arguments),
        **source_options.options(arguments),
        format=arguments.format,
        compression=arguments.compression,
        shards=arguments.shards,
        calibrate=arguments.calibrate,
        measure=arguments.measure,
        codecs=arguments.codecs,
        plot=arguments.plot,
    )
    show(found, as_json=arguments.json)
    if arguments.plot:
        tell(f"drew {arguments.plot}")
    return 0
