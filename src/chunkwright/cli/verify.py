"""Compare the contents of two files or stores, however each is chunked and compressed.

With one file, decode every stored chunk and name those that are damaged. The exit status is 1
if there is a difference or any damage.
"""

import argparse
import sys

from chunkwright.cli.output import show


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", help="a file or store")
    parser.add_argument("second", metavar="B", nargs="?", help="the one to compare it with")
    parser.add_argument(
        "--memory",
        metavar="SIZE",
        help="the most that the process may take, such as 1GB (default: half of what is free)",
    )
    parser.add_argument("--threads", type=int, metavar="N", help="default: one for each core")
    parser.add_argument(
        "--scratch",
        metavar="DIR",
        help="where values may rest if the files' chunks cross and memory is short "
        "(default: the folder for temporary files)",
    )


def run(arguments: argparse.Namespace) -> int:
    from chunkwright.comparing.verify import verify_locations

    report = verify_locations(
        arguments.first,
        arguments.second,
        memory=arguments.memory,
        threads=arguments.threads,
        scratch=arguments.scratch,
        progress=sys.stderr.isatty(),
        whole_process=True,
    )
    show(report, as_json=arguments.json)
    return 0 if report else 1
