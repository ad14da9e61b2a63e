"""Put several sources together as one tree: merged, joined along a dimension, or stacked."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from chunkwright.cf.history import COMBINED, history_lines
from chunkwright.errors import OptionError
from chunkwright.model.backing import Backing
from chunkwright.model.spec import Format
from chunkwright.model.tree import Tree
from chunkwright.views.concat.provenance import ALWAYS_OWN
from chunkwright.views.concat.tree import ConcatView
from chunkwright.views.labels import LabelledView, find_labels
from chunkwright.views.options import SourceOptions
from chunkwright.views.view import View, release

_FLAGS = ("concat", "stack", "labels", "overlap", "varying", "coord_tolerance")


def combine_parts(
    parts: Sequence[Tree], options: SourceOptions, target_format: Format | None, given: int
) -> Tree:
    """Combine views that open on demand. The result owns them, and pickles.

    Its history says so, unless it is to be plain HDF5, where that attribute has no meaning. A
    selection may have left fewer parts than were `given`.
    """
    if len(parts) == 1 and not options.joins:
        tree = parts[0]
    elif options.stack is None:
        tree = ConcatView(parts, options.concat, options)
    else:
        tree = ConcatView(_members(parts, options.stack, options), options.stack, options)
    if given == 1 or (target_format or tree.format) == "hdf5":
        return tree
    return _WithHistory(tree, _history_line(len(parts), options))


def _members(parts: Sequence[Tree], dim: str, options: SourceOptions) -> Sequence[Tree]:
    """The steps of a stack. With `concat` too, each is the join of the parts of one label."""
    if not isinstance(dim, str) or not dim.strip(". ") or "/" in dim or dim == options.concat:
        raise OptionError(f"stack={dim!r} cannot name a new dimension. Give one such as 'member'.")
    if options.labels is None:
        if options.concat is None:
            return parts
        raise OptionError(
            "with both concat and stack, labels (--labels) must say which files belong together."
        )
    labels = find_labels([part.location for part in parts], options.labels)
    if options.concat is None:
        return [LabelledView(part, dim, label) for part, label in zip(parts, labels, strict=True)]
    groups: dict[Any, list[Tree]] = defaultdict(list)
    for part, label in zip(parts, labels, strict=True):
        groups[label].append(part)
    members = []
    for label, group in groups.items():
        members.append(LabelledView(ConcatView(group, options.concat, options), dim, label))
        release(members[-1])
    return members


def _history_line(count: int, options: SourceOptions) -> str:
    """It has no date and no path, so that a later `resume` comes to the same line."""
    defaults, words = SourceOptions(), []
    for name in _FLAGS:
        if (value := getattr(options, name)) != getattr(defaults, name):
            words += [f"--{name.replace('_', '-')}", str(getattr(value, "pattern", value))]
    return f"{COMBINED}{count} source{'s' * (count > 1)}{' with ' * bool(words)}{shlex.join(words)}"


class _WithHistory(View):
    """A tree with one more line in its `history`, and no identifier of a source."""

    def __init__(self, source: Tree, line: str) -> None:
        super().__init__(source)
        self._line = line

    def attrs(self, path: str) -> dict[str, Any]:
        attrs = super().attrs(path)
        if path != "/":
            return attrs
        if (lines := history_lines(attrs)) is not None:
            attrs["history"] = "\n".join([*lines, self._line])
        return {name: value for name, value in attrs.items() if name.lower() not in ALWAYS_OWN}

    def own_backing(self, path: str) -> Backing:
        return self.sources[0].own_backing(path)
