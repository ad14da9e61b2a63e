"""Print the last frames of a log as a table, as JSON Lines or as CSV, and perhaps follow it."""

import argparse
import sys

from chunkwright.cli import source_options
from chunkwright.cli.output import tell
from chunkwright.errors import OptionError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("log", metavar="LOG", help="the file or store")
    add("-n", "--frames", type=int, default=10, metavar="N", help="how many frames (default 10)")
    add("-f", "--follow", action="store_true", help="go on printing frames as they are committed")
    add("--timeout", type=float, metavar="SECONDS", help="stop following after so long a pause")
    add("--group", help="the log's group, if the file holds several")
    add(
        "--columns",
        action="append",
        metavar="NAME,...",
        help="only these, and in full; otherwise a large array is shown by its shape",
    )
    add("--csv", action="store_true", help="print CSV")
    source_options.configure_storage(parser)


def run(arguments: argparse.Namespace) -> int:
    from chunkwright.cli import frame_text
    from chunkwright.logs.reading import read_log

    if arguments.frames < 0:
        raise OptionError(f"-n {arguments.frames} makes no sense. Give a number of frames.")
    if arguments.csv and arguments.json:
        raise OptionError("--csv and --json exclude each other. Choose one.")
    if arguments.timeout is not None and not (arguments.follow and arguments.timeout >= 0):
        raise OptionError("--timeout needs -f, and a number of seconds that is not negative.")
    storage = source_options.storage_options(arguments)
    with read_log(arguments.log, group=arguments.group, storage_options=storage) as log:
        names = [
            name
            for given in arguments.columns or ()
            for name in ([given] if given in log else map(str.strip, given.split(",")))
            if name
        ]
        for name in names:
            log[name]  # It refuses a name that is no column's.
        form = frame_text.Csv if arguments.csv else frame_text.Table
        printer = (frame_text.JsonLines if arguments.json else form)()
        end = log.frames
        batches = log._batches(
            max(end - arguments.frames, 0),
            arguments.timeout if arguments.follow else 0,
            lambda kept: tell(f"the log was truncated to {kept:,} frames"),
            frame_text.only(names) if names else frame_text.in_brief,
        )
        try:
            for first, frames in batches:
                shown = frames if arguments.follow else frames[: max(end - first, 0)]
                printer.print(names or list(log), first, shown)
                sys.stdout.flush()
                if not arguments.follow and first + len(frames) >= end:
                    break
        except KeyboardInterrupt:
            return 130  # That is how following ends.
    return 0
