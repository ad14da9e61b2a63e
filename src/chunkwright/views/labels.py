"""Label the sources of a stack from their names."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np

from chunkwright.errors import OptionError, ReadOnlyError
from chunkwright.model.backing import Backing, Layout, RegionBacking
from chunkwright.model.dtypes import TEXT
from chunkwright.model.grid import Box
from chunkwright.model.spec import ArraySpec, Description
from chunkwright.model.tree import Entry, Kind, Tree
from chunkwright.model.types import Values
from chunkwright.views.view import View

_NUMBERS = ((r"[-+]?[0-9]{1,18}", int), (r"[-+]?[0-9]{1,15}(\.[0-9]{1,15})?", float))


def find_labels(locations: Sequence[str], pattern: str) -> list[Any]:
    """What a regular expression's groups find in each name: numbers if all are, or else text.

    It is tried on the files' own names. If it misses one, its last match in each path counts.
    """
    try:
        regex = re.compile(pattern)
    except (re.error, TypeError) as error:
        raise OptionError(
            f"labels={pattern!r} is no regular expression: {error}. Give one such as '_(r\\d+)_'."
        ) from None
    # The query of a URL is no part of its name, and may hold a secret.
    paths = [(each.partition("?")[0] if "://" in each else each).rstrip("/") for each in locations]
    matches = [regex.search(os.path.basename(path)) for path in paths]
    if not all(matches):
        matches = [[None, *regex.finditer(path)][-1] for path in paths]
    texts = []
    for path, match in zip(paths, matches, strict=True):
        if not (text := match and "_".join(filter(None, match.groups() or [match[0]]))):
            raise OptionError(
                f"labels (--labels) '{regex.pattern}' finds nothing in {path!r}. Give a regular "
                "expression that matches every name, with the label in parentheses."
            )
        texts.append(text)
    for form, number in _NUMBERS:
        numbers = [number(text) for text in texts if re.fullmatch(form, text)]
        # "1.1" and "1.10" are two versions, but one number.
        if len(numbers) == len(texts) and len({*numbers}) == len({*texts}):
            return numbers
    return texts


def label_example(locations: Sequence[str]) -> str:
    """Words that offer an expression for the stretch in which names differ, if there is one."""
    names = [re.split("([_.])", os.path.basename(each.rstrip("/"))) for each in locations]
    head = _shared_start(names)
    tail = _shared_start([words[len(head) :][::-1] for words in names])[::-1]
    before, after = (re.escape("".join(words)) for words in (head[-2:], tail[:2]))
    pattern = f"{before}(.+){after}"
    with suppress(OptionError):
        if len({*find_labels(locations, pattern)}) == len(locations):
            return f", such as {shlex.quote(pattern)}"
    return ""


def _shared_start(names: Sequence[Sequence[str]]) -> list[str]:
    columns = zip(*names, strict=False)
    return [column[0] for column in takewhile(lambda words: len({*words}) == 1, columns)]


class LabelledView(View):
    """A tree with one more array: a scalar that gives its place along a new dimension."""

    def __init__(self, source: Tree, dim: str, label: Any) -> None:
        super().__init__(source)
        self._path = f"/{dim}"
        self._label = np.array(label, TEXT if isinstance(label, str) else None)

    def kind(self, path: str) -> Kind | None:
        return "array" if path == self._path else super().kind(path)

    def children(self, path: str) -> list[str]:
        return super().children(path) + [self._path[1:]] * (path == "/")

    def walk(self, path: str = "/", *, follow_links: bool = False) -> Iterator[Entry]:
        if super().kind("/") == "array" or super().kind(self._path):
            raise OptionError(
                f"cannot label {self.location!r}: it has no place for a new array "
                f"{self._path[1:]!r}. Stack along another name, or leave out labels (--labels)."
            )
        if path != self._path:
            yield from super().walk(path, follow_links=follow_links)
        if path in ("/", self._path):
            yield Entry(self._path, "array")

    def attrs(self, path: str) -> dict[str, Any]:
        return {} if path == self._path else super().attrs(path)

    def spec(self, path: str) -> ArraySpec:
        return ArraySpec.of((), self._label.dtype) if path == self._path else super().spec(path)

    def describe(self, path: str) -> Description:
        if path != self._path:
            return super().describe(path)
        return Description("contiguous", (), 0, "library", "it comes from the file's name")

    def backing(self, path: str, *, library: bool = False) -> Backing:
        if path != self._path:
            return super().backing(path, library=library)
        return _Label(self._label, f"the label of {self.location!r}")

    def own_backing(self, path: str) -> Backing:
        return self.backing(path) if path == self._path else self.sources[0].own_backing(path)


class _Label(RegionBacking):
    def __init__(self, value: Values, label: str) -> None:
        fill = np.array("", TEXT) if value.dtype.hasobject else np.zeros_like(value)
        self._value, self.label, self.layout = value, label, Layout((), value.dtype, (), fill)

    def weigh(self, box: Box) -> int:
        return len(str(self._value).encode(errors="replace"))

    def read(self, box: Box, out: Values) -> None:
        out[...] = self._value

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError(f"{self.label} cannot be written.")
