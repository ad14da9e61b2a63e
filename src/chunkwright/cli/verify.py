"""Compare the contents of two files or stores, however each is chunked and compressed.

Several sources are selected from and combined as `rechunk` would, and compared with the last.
With one file, decode every stored chunk and name those that are damaged. The exit status is 1
if there is a difference or any damage.
"""

import argparse

from chunkwright.cli import source_options
from chunkwright.cli.output import show


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SRC... COPY [options]\n       %(prog)s FILE [options]"
    parser.add_argument(
        "locations",
        nargs="+",
        metavar="SRC... COPY",
        help=f"{source_options.SOURCES}, and last the file or store to compare them with",
    )
    source_options.configure(parser)
    source_options.configure_limits(parser, "how far values may differ")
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
    from chunkwright.comparing.verify import verify_sources
    from chunkwright.views.options import SourceOptions

    *sources, last = arguments.locations
    report = verify_sources(
        sources or last,
        last if sources else None,
        SourceOptions.take(source_options.options(arguments)),
        memory=arguments.memory,
        threads=arguments.threads,
        scratch=arguments.scratch,
        progress=True,
        whole_process=True,
    )
    show(report, as_json=arguments.json)
    return 0 if report else 1
