"""Open any sources as one tree: find them, select from them and combine them."""

import errno
import glob
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from chunkwright.commit.sidecars import journal_path
from chunkwright.errors import BusyError, Error, MissingFileError, OptionError, WrongTypeError
from chunkwright.formats.opening import open_tree
from chunkwright.model.spec import Format
from chunkwright.model.tree import Tree
from chunkwright.storage.locations import absolute, is_remote, location_of
from chunkwright.storage.stamps import Stamps
from chunkwright.views.options import SourceOptions

Source: TypeAlias = str | Tree
"""A location, or a view of something that its caller has open."""


def find_sources(source: Any, options: SourceOptions) -> list[Source]:
    """The sources that a user means by a path, a URL, a pattern, a handle, or several of them."""
    return list(source_locations(source, options))


def locations_of(sources: Iterable[Source]) -> list[str]:
    return [each if isinstance(each, str) else each.location for each in sources]


def source_locations(source: Any, options: SourceOptions) -> list[str]:
    """Expand paths, URLs and patterns. A name that exists is never taken for a pattern."""
    # Open files and arrays can be looped over too, but what they give are not paths.
    if isinstance(source, Mapping) or hasattr(source, "chunks"):
        raise WrongTypeError(
            f"cannot copy from a {type(source).__name__}. Give the path of its file, or store "
            "its values with create_array(name, data=..., chunks=...)."
        )
    single = isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable)
    locations = []
    for location in map(location_of, [source] if single else source):
        if is_remote(location) or os.path.lexists(location) or not glob.has_magic(location):
            locations.append(location)
        elif matches := sorted(glob.glob(location, recursive=True)):
            locations += matches
        else:
            raise MissingFileError(f"no file matches {location!r}. Check the path.")
    if not locations:
        raise OptionError("there is no source. Name at least one file.")
    return locations


@dataclass(frozen=True, slots=True)
class OpenSource:
    """All the sources of a request as one tree, and the state of every file behind it."""

    tree: Tree
    locations: list[str]
    inputs: Stamps
    """Every file and store that the tree reads, as it was before it was read."""
    origin: str | Tree
    """What a worker needs to open the same tree: a location, or a view, which pickles."""

    @contextmanager
    def watched(self) -> Iterator[Callable[[], None]]:
        """Give the check that must pass, last of all, before a copy is published.

        A source that changes under a copy can also make it fail in any number of ways. The change
        is then named as the cause.
        """
        checked = False

        def require_unchanged() -> None:
            nonlocal checked
            checked = True  # From here on, it may be we who replace the source.
            if changed := self.inputs.changed() or (self.tree.stale() and self.tree.location):
                raise BusyError(
                    errno.EAGAIN,
                    f"{changed!r} was changed while it was copied, so nothing was written. A new "
                    "time, mode or hard link counts too. Wait for the program that changes it to "
                    "end, and try again.",
                )

        try:
            yield require_unchanged
        except (Error, OSError) as error:
            if not (checked or isinstance(error, BusyError)):
                require_unchanged()
            raise


@contextmanager
def open_source(
    sources: Sequence[Source], options: SourceOptions, *, target_format: Format | None = None
) -> Iterator[OpenSource]:
    """Open sources as one tree. Views are applied here, and no later step knows of them.

    One location with no options gives its format's own tree. `target_format` is that of a copy.
    """
    locations = locations_of(sources)
    inputs = _stamped(locations)
    origin: str | Tree
    if len(sources) == 1 and not options.joins:
        tree, origin = open_tree(locations[0]), absolute(locations[0])
        if options.follow_links and target_format:
            from chunkwright.formats.convert.cf_tree import conversion_source

            if (view := conversion_source(tree, target_format)) is not tree:
                tree = origin = view
    else:
        from chunkwright.views.combining import combine_parts
        from chunkwright.views.view import FileView

        tree = origin = combine_parts([FileView(each, inputs) for each in locations], options)
    with closing(tree):
        inputs.add(tree.inputs())
        yield OpenSource(tree, locations, inputs, origin)


def _stamped(locations: list[str]) -> Stamps:
    inputs = Stamps()
    for location in locations:
        if not os.path.isfile(location) or os.path.exists(journal_path(os.path.realpath(location))):
            # Opening finishes a dead writer's commit, which must not pass for a later change.
            open_tree(location).close()
        inputs.add([absolute(location)])
    return inputs
