"""Many sources as one file to read, with no copy made."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from chunkwright.arrays.file import File
from chunkwright.arrays.session import OpenOptions, Session
from chunkwright.errors import OptionError
from chunkwright.model.tree import Tree
from chunkwright.model.units import parse_size
from chunkwright.storage.locations import absolute
from chunkwright.views.live import LiveView
from chunkwright.views.options import Overlap, SourceOptions, Varying
from chunkwright.views.sources import Source, find_sources, is_plain, locations_of, source_tree


def combine(
    source: Any,
    *,
    variables: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    sel: Mapping[str, Any] | str | None = None,
    isel: Mapping[Any, Any] | str | None = None,
    concat: str | int | None = None,
    stack: str | None = None,
    labels: str | None = None,
    overlap: Overlap = "refuse",
    varying: Varying = "refuse",
    coord_tolerance: float = 0.0,
    max_error: Any = None,
    keepbits: Any = None,
    follow_links: bool = False,
    check: Literal["all", "sample"] = "all",
    memory: int | str | None = None,
    threads: int | None = None,
    **more: Any,
) -> File:
    """Show sources as the one read-only file that `rechunk` would make of them.

    It looks at each source once. After that, a read opens only the files that it needs.

    Args:
        source: A path, a URL, a pattern, or a `File`, `Group` or `Array`; or several.
        variables: Only these arrays or groups, with their coordinates, bounds and grid mappings.
        drop: All but these arrays or groups.
        sel: By coordinate: a label, a list, or a slice that includes both its ends.
        isel: By dimension: a position, a list, or a slice as in Python.
        concat: Join along this dimension. Sources with different variables merge.
        stack: Stack along a new dimension of this name.
        labels: For `stack`: a regular expression that finds each label in its file's name.
        overlap: Which of the steps that several sources have to take.
        varying: What to do with an array that is not joined, yet differs between sources.
        coord_tolerance: How far the coordinates of the sources may differ.
        max_error, keepbits: Show floats as `rechunk` would round them.
        follow_links: Take in the data behind external links and virtual arrays.
        check: With "sample", a join of many files reads only the coordinate of most, and checks
            each when it is first read. One that then proves to differ is refused.
        memory: The bound on caches and buffers, apart from the arrays that you get.
        threads: How many cores decode. The default is all, up to 16.
    """
    given = dict(locals())
    for own in ("source", "check", "memory", "threads", "more"):
        del given[own]
    options = SourceOptions.parse(given | more, "combine")
    if check not in ("all", "sample"):
        raise OptionError(f"check={check!r} is not understood. Choose one of all, sample.")
    nbytes = None if memory is None else parse_size(memory, option="memory")
    sources = [absolute(s) if isinstance(s, str) else s for s in find_sources(source, options)]
    first, *others = locations_of(sources)
    name = f"{first} and {len(others)} more" if others else first
    opening = OpenOptions(name, threads=threads, memory_nbytes=nbytes)
    return File(_CombinedSession(opening, sources, options, check == "sample"), "/")


class _CombinedSession(Session):
    """In a forked child or a pickled copy, it combines the same sources again."""

    def __init__(
        self, opening: OpenOptions, sources: list[Source], options: SourceOptions, sample: bool
    ) -> None:
        self._sources, self._source_options, self._sample = sources, options, sample
        super().__init__(opening)

    def _open(self, options: OpenOptions) -> Tree:
        return LiveView(self._sources, self._source_options, sample=self._sample)

    def as_source(self) -> Source:
        super().as_source()  # It refuses a file that was closed.
        sources = [each if isinstance(each, str) else copy.deepcopy(each) for each in self._sources]
        if is_plain(sources, self._source_options):
            return sources[0]
        return source_tree(sources, self._source_options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _CombinedSession, (
            self._as_reader,
            self._sources,
            self._source_options,
            self._sample,
        )
