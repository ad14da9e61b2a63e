"""Choose chunks for the way a file will be read, and say what they gain. The file is not changed.

For example: chunkwright plan era5.nc --read time --read lat,lon
"""

import argparse

from chunkwright.cli import shape_options
from chunkwright.cli.output import show, tell


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an HDF5 or netCDF file, or a Zarr store")
    shape_options.configure(parser)
    parser.add_argument(
        "--follow-links", action="store_true", help="plan for virtual and linked arrays too"
    )
    target = parser.add_argument_group("if the data is to be stored in another way")
    target.add_argument("--format", help="hdf5, netcdf4, zarr2 or zarr3")
    target.add_argument("--compression", default="keep", help="such as gzip:4, zstd or none")
    target.add_argument("--shards", help="for Zarr 3: a shape, a size, auto or none")
    proof = parser.add_argument_group("evidence")
    proof.add_argument(
        "--calibrate",
        action="store_true",
        help="take the costs from this machine and the file's own chunks",
    )
    proof.add_argument(
        "--measure",
        action="store_true",
        help="time the reads on a sample of the data, written to TMPDIR in the best few shapes",
    )
    proof.add_argument(
        "--plot", metavar="PICTURE", help="draw the trade-off into a .png, .svg or .pdf file"
    )


def run(arguments: argparse.Namespace) -> int:
    from chunkwright.advice.plan import plan

    found = plan(
        arguments.file,
        **shape_options.options(arguments),
        follow_links=arguments.follow_links,
        format=arguments.format,
        compression=arguments.compression,
        shards=arguments.shards,
        calibrate=arguments.calibrate,
        measure=arguments.measure,
        plot=arguments.plot,
    )
    show(found, as_json=arguments.json)
    if arguments.plot:
        tell(f"drew {arguments.plot}")
    return 0
