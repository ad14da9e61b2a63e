"""Results go to standard output; everything else goes to standard error."""

import sys
from typing import Any, Protocol

from chunkwright.model.messages import printable


class Result(Protocol):
    """What a command gives: text through `str`, and JSON through `to_dict`."""

    def to_dict(self) -> dict[str, Any]: ...


def show(result: Result, *, as_json: bool) -> None:
    """Print a result on standard output."""
    if as_json:
        import json

        print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
    else:
        print(_printable(str(result), sys.stdout.encoding))


def tell(message: str) -> None:
    """Print a warning, an error or a note on standard error."""
    print(_printable(f"chunkwright: {message}", sys.stderr.encoding), file=sys.stderr)


def _printable(text: str, encoding: str | None) -> str:
    return encodable("\n".join(printable(line) for line in text.split("\n")), encoding)


def encodable(text: str, encoding: str | None) -> str:
    """The text, with escapes for what a stream of that encoding cannot take."""
    encoding = encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
