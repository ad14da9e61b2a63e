"""Reach arrays by their names in a store that cannot list its members."""

from collections.abc import Iterable, Iterator

from chunkwright.model.tree import Entry, Tree, split
from chunkwright.views.select.companions import Companions, ancestors
from chunkwright.views.view import View


class NamedView(View):
    """A tree whose groups list only what is at `paths`, and the arrays that describe those."""

    def __init__(self, source: Tree, paths: Iterable[str]) -> None:
        super().__init__(source)
        source = self.sources[0]
        self._members: dict[str, dict[str, None]] = {"/": {}}
        companions, found = Companions(source), [path for path in paths if source.kind(path)]
        for path in found:
            if source.kind(path) == "group":
                found += [each for each in source.array_paths(path) if each not in found]
            else:
                found += [each for each in companions.of(path) if each not in found]
            for group, name in map(split, [path, *ancestors(path)][:-1]):
                self._members.setdefault(group, {})[name] = None

    def children(self, path: str) -> list[str]:
        return list(self._members.get(path, ()))

    def walk(self, path: str = "/", *, follow_links: bool = False) -> Iterator[Entry]:
        return Tree.walk(self, path)
