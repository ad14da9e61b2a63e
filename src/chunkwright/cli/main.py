"""Choose a command, run it, and turn what goes wrong into a message and an exit status.

Each command is a module with `configure(parser)` and `run(arguments) -> int`. It imports the
library inside `run`, so that `--help` answers at once.
"""

import argparse
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import chunkwright
from chunkwright.cli.output import tell
from chunkwright.cli.shape_options import rejoined
from chunkwright.errors import ChunkwrightWarning, Error, OptionError
from chunkwright.system import process

_COMMANDS = {
    "inspect": "show a file's arrays and how they are stored",
    "plan": "choose chunks for the way a file will be read",
    "rechunk": "copy a file into new chunks, compression or format",
    "update": "add new steps to an archive in place",
    "verify": "compare two files, or check one for damage",
    "tail": "print the last frames of a log, or follow it",
    "recover": "finish or undo what a killed writer left",
    "demo": "plan, rechunk, verify and time a file",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command of `argv`. Without that, the process is taken to be the command's own."""
    if argv is None:
        return process.ending_quickly(lambda: main(sys.argv[1:]))
    process.tune_start_up()
    words = rejoined(argv)
    if not words:
        _parser(words).print_help(sys.stderr)
        return 2
    arguments = _parse(words)
    process.interrupt_on_sigterm()
    with warnings.catch_warnings():
        warnings.simplefilter("always", ChunkwrightWarning)
        warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
        return _run(arguments)


def _parse(words: Sequence[str]) -> argparse.Namespace:
    """Parse a command. One that has a list of `locations` may have options in among them."""
    parser = _parser(words)
    arguments, rest = parser.parse_known_args(words)
    if rest:
        if not hasattr(arguments, "locations") or any(word.startswith("-") for word in rest):
            # A URL, or the value of a misspelt flag, may hold a secret.
            shown = (re.sub(r"(?s)(=|://).*", r"\1...", word) for word in rest)
            parser.error(f"unrecognized arguments: {' '.join(shown)}")
        arguments.locations += rest
    return arguments


def _run(arguments: argparse.Namespace) -> int:
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        process.discard_output(sys.stdout.fileno())  # The reader has what it wants.
        return 1
    except (Error, OSError) as error:
        tell(f"error: {error}")
        return 2 if isinstance(error, OptionError) else 1
    except MemoryError:
        tell("error: out of memory. Close other programs, or set a lower --memory.")
        return 1
    except KeyboardInterrupt as interrupt:
        usual = ["The source is untouched, and no unfinished output was published."]
        tell(" ".join(["interrupted.", *getattr(interrupt, "__notes__", usual)]))
        return 130


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from chunkwright.codecs.kernel import IMPLEMENTATION

        print(f"chunkwright {chunkwright.__version__} ({IMPLEMENTATION} kernel)")
        parser.exit()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse quotes what it refuses, and a URL's login or query may be secret."""
        without_logins = re.sub(r"(?<=://)[^\s/]*@", "", message)
        super().error(re.sub(r"(://[^\s?]*)\?[^\s']*", r"\1", without_logins))


def _parser(words: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="chunkwright",
        description="Plan, rechunk and check chunked arrays in HDF5, netCDF and Zarr files.",
        epilog="Try `chunkwright demo`. Each command has its own --help.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and kernel")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # The other commands are needed only to list them.
    for name in [name for name in _COMMANDS if name in words[:1]] or _COMMANDS:
        command = commands.add_parser(name, help=_COMMANDS[name], allow_abbrev=False)
        if name in words[:1]:
            module = import_module(f"chunkwright.cli.{name}")
            command.description = module.__doc__
            module.configure(command)
            command.add_argument("--json", action="store_true", help="print the result as JSON")
            command.set_defaults(run=module.run)
    return parser
