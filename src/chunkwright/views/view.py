"""The base of all views, and the view that opens a file only while it is needed."""

import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from chunkwright.errors import ReadOnlyError
from chunkwright.formats.convert.cf_tree import CfTree, attrs_for_copy, cf_view
from chunkwright.formats.opening import one_of_many, open_tree
from chunkwright.model.backing import Backing
from chunkwright.model.spec import ArraySpec, Description, Dimension, Format
from chunkwright.model.tree import Entry, Kind, Tree, join
from chunkwright.storage.locations import absolute, is_remote
from chunkwright.storage.stamps import Stamps, ask_each
from chunkwright.system import process

_OPENED_AHEAD = 16


def _leaves(tree: Tree) -> Iterator[Tree]:
    """The trees at the bottom of a view of views."""
    if isinstance(tree, View) and tree.sources:
        for source in tree.sources:
            yield from _leaves(source)
    else:
        yield tree


class View(CfTree):
    """A read-only tree that shows its first source as it is, but for what a subclass overrides.

    It owns its sources: it closes them, and no other view may share them. It pickles if they do.
    """

    recipe: object = None
    """How the sources of a job made it, by which a later run can tell that it is the same."""

    def __init__(self, *sources: Tree) -> None:
        self.sources = [cf_view(source) for source in sources]
        self.location = sources[0].location
        if len(sources) > 1:
            first, *others = _leaves(self)
            self.location = f"{first.location} and {len(others)} more"

    def source_of(self, path: str) -> Tree:
        """The tree that answers for a path."""
        return self.sources[0]

    def shows(self, path: str) -> bool:
        """Whether a name of the source is part of the view."""
        return True

    @cached_property
    def format(self) -> Format:  # type: ignore[override]
        return self.source_of("/").format

    @property
    def classic_model(self) -> bool:
        return self.source_of("/").classic_model

    def kind(self, path: str) -> Kind | None:
        return self.source_of(path).kind(path) if self.shows(path) else None

    def identity(self, path: str) -> Hashable:
        return self.source_of(path).identity(path)

    def origin(self, path: str) -> str:
        return self.source_of(path).origin(path)

    def children(self, path: str) -> list[str]:
        names = self.source_of(path).children(path)
        return [name for name in names if self.shows(join(path, name))]

    def walk(self, path: str = "/", *, follow_links: bool = False) -> Iterator[Entry]:
        entries = self.source_of(path).walk(path, follow_links=follow_links)
        return (entry for entry in entries if self.shows(entry.path))

    def attrs(self, path: str) -> dict[str, Any]:
        return attrs_for_copy(self.source_of(path), path)

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        return self.source_of(path).dimensions(path)

    def spec(self, path: str) -> ArraySpec:
        return self.source_of(path).spec(path)

    def describe(self, path: str) -> Description:
        return self.source_of(path).describe(path)

    def backing(self, path: str, *, library: bool = False) -> Backing:
        return self.source_of(path).backing(path, library=library)

    def inputs(self) -> Iterator[str]:
        return (name for source in self.sources for name in source.inputs())

    def stale(self) -> bool:
        return any(
            ask_each(lambda source: source.stale(), self.sources, remote=is_remote(self.location))
        )

    def release(self) -> None:
        """Close the files that can be opened again on demand. All backings die."""
        for source in self.sources:
            release(source)

    def close(self, *, commit: bool = False) -> None:
        self.release()
        for source in self.sources:
            source.close()

    def _refuse(self) -> NoReturn:
        raise ReadOnlyError(f"{self.location!r} is a view of other files. Change those.")


def release(tree: Tree) -> None:
    """Release a view. Any other tree stays open, as it could not be opened again."""
    if isinstance(tree, View):
        tree.release()


def in_turn(parts: Sequence[Tree]) -> Iterator[Tree]:
    """The parts in order. Remote files are opened a few ahead, so that their waits overlap."""
    if len(parts) < 2 or not any(is_remote(part.location) for part in parts):
        yield from parts
        return
    from concurrent.futures import ThreadPoolExecutor, wait

    with ThreadPoolExecutor(_OPENED_AHEAD) as pool:
        openings = [pool.submit(part.kind, "/") for part in parts[:_OPENED_AHEAD]]
        for place, part in enumerate(parts):
            wait([openings[place]])  # A failure is met again, by whoever uses the part.
            if len(openings) < len(parts):
                openings.append(pool.submit(parts[len(openings)].kind, "/"))
            yield part


class FileView(View):
    """A file or store that is opened on first use, and again after a release, a fork or a pickle.

    It goes stale if a file changes after `inputs` first named it, and added it to `stamps`.
    Views that share `kinds`, which starts empty, describe files of one structure only once.
    """

    _tree: Tree | None

    def __init__(
        self, location: str, stamps: Stamps | None = None, kinds: dict[Hashable, Any] | None = None
    ) -> None:
        self.sources, self._kinds = [], kinds
        self.location = absolute(location)  # A worker may have another working directory.
        self._stamps = Stamps() if stamps is None else stamps
        self._inputs: list[str] = []
        self._start()

    def __reduce__(self) -> tuple[Any, ...]:
        return FileView, (self.location,)

    def source_of(self, path: str) -> Tree:
        if not self._owner.is_current:
            self._start()
        with self._opening:
            self._tree = self._tree or self._open()
            return self._tree

    def own_backing(self, path: str) -> Backing:
        return self.source_of(path).own_backing(path)

    def inputs(self) -> Iterator[str]:
        if not self._inputs:
            self._stamps.add([self.location])
            self._inputs = list(self.source_of("/").inputs())
            self._stamps.add(self._inputs)
        return iter(self._inputs)

    def stale(self) -> bool:
        return Stamps({name: self._stamps[name] for name in self._inputs}).changed() is not None

    def release(self) -> None:
        tree, self._tree = self._tree, None
        if tree is not None and self._owner.is_current:
            tree.close()

    def _open(self) -> Tree:
        tree = open_tree(self.location)
        return cf_view(tree if self._kinds is None else one_of_many(tree, self._kinds))

    def _start(self) -> None:
        self._owner, self._opening = process.Owner(), threading.Lock()
        self._tree = None
