"""Take some arrays and groups out of a tree, each with the arrays that describe it."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

from chunkwright.errors import OptionError
from chunkwright.formats.convert.links import destination
from chunkwright.formats.pack_layout import COLUMNS_ATTR
from chunkwright.model.backing import Backing
from chunkwright.model.messages import suggestion
from chunkwright.model.spec import ArraySpec, Description, Dimension
from chunkwright.model.tree import Entry, Kind, Link, Tree, join, split
from chunkwright.views.select.companions import (
    Companions,
    ancestors,
    is_within,
    nearest_array,
    words_of,
)
from chunkwright.views.view import View

_TIDIED = ("coordinates", "bounds", "climatology", "grid_mapping", "ancillary_variables")
"""Readers stumble if these name an array that is not there."""


def unknown_name(name: str, paths: Iterable[str], where: str) -> OptionError:
    names = [path[1:] for path in paths if path != "/"]
    deeper = [each for each in names if f"/{each}".endswith(join("/", name))]
    hint = f"Did you mean {deeper[0]!r}?" if deeper else suggestion(name.lstrip("/"), names)
    return OptionError(f"there is no array or group {name!r} in {where}. {hint}")


class PickedView(View):
    """The objects at `chosen` and below, less those at `dropped`, with `root` as the top.

    A link that would lead out of the view is replaced by what it leads to. An array from above
    `root` that describes a chosen one moves to the top.
    """

    def __init__(
        self,
        source: Tree,
        chosen: Collection[str],
        dropped: Collection[str] = (),
        *,
        root: str = "/",
        follow_links: bool = False,
    ) -> None:
        super().__init__(source)
        self._root, self._dropped, self._follow_links = root, dropped, follow_links
        self._entries = {"/": Entry("/", "group")}
        self._origins = {"/": root}
        """The source's path of each entry."""
        source = self.sources[0]
        if source.kind("/") == "array":
            self._entries["/"] = Entry("/", "array")
            return
        every = {entry.path: entry for entry in source.walk(follow_links=follow_links)}
        self._check_pack(every, chosen)
        met: dict[str, Entry] = {}
        for path in chosen:
            self._meet(path, every, met)
        self._describe(every, met)
        order = {path: number for number, path in enumerate(every)}
        for path in sorted(met, key=lambda each: order.get(each, len(order))):
            self._add(met[path], met)

    def _check_pack(self, every: Iterable[str], chosen: Collection[str]) -> None:
        is_pack = self._root == "/" and COLUMNS_ATTR in self.sources[0].attrs("/")
        if is_pack and ("/" not in chosen or any(path in self._dropped for path in every)):
            raise OptionError(
                f"cannot leave out arrays of the pack {self.location!r}, whose attributes "
                "list them. Pack the columns that you want anew, from chunkwright.Dataset."
            )

    def _is_dropped(self, path: str) -> bool:
        return any(is_within(path, each) for each in self._dropped)

    def _meet(self, top: str, every: Mapping[str, Entry], met: dict[str, Entry]) -> None:
        """Add what lies at a path and below, even if the path leads through a link."""
        if top not in every or every[top].link:
            entries = list(self.sources[0].walk(top, follow_links=self._follow_links))
        elif every[top].kind == "group":
            entries = [entry for path, entry in every.items() if is_within(path, top)]
        else:
            entries = [every[top]]
        for entry in entries:
            if not self._is_dropped(entry.path) and (entry.path == top or entry.path not in met):
                met[entry.path] = entry

    def _describe(self, every: Mapping[str, Entry], met: dict[str, Entry]) -> None:
        """Add what the links and the arrays that were met need, and what that needs in turn."""
        source, done = self.sources[0], set[str]()
        moved: dict[str, str] = {}
        companions = Companions(source)
        while waiting := [entry for path, entry in met.items() if path not in done]:
            for path, kind, link in waiting:
                done.add(path)
                if kind == "array":
                    for other in companions.of(path):
                        if other not in met:
                            self._meet(other, every, met)
                elif link is not None and not (link := destination(source, path, link)).file:
                    target = moved.get(link.target, link.target)
                    if target in met and is_within(target, self._root):
                        met[path] = met[path]._replace(link=Link(self._shown(target)))
                    elif source.kind(path) and not is_within(path, target):
                        moved[target] = path
                        done.remove(path)
                        self._meet(path, every, met)

    def _shown(self, path: str) -> str:
        if is_within(path, self._root):
            return join("/", path[len(self._root) :])
        return join("/", split(path)[1])

    def _add(self, entry: Entry, met: Mapping[str, Entry]) -> None:
        path = self._shown(entry.path)
        if not is_within(entry.path, self._root) and join(self._root, path[1:]) in met:
            return
        for group in reversed(list(ancestors(path))):
            self._entries[group] = Entry(group, "group")
            self._origins[group] = join(self._root, group[1:])
        self._entries.setdefault(path, entry._replace(path=path))
        self._origins[path] = entry.path

    def _own(self, path: str) -> str:
        return self._origins.get(path) or join(self._root, path[1:])

    def shows(self, path: str) -> bool:
        if path in self._entries:
            return True
        entries = (self._entries.get(group) for group in ancestors(path))
        linked = next(filter(None, entries)).link is not None
        return linked and not self._is_dropped(self._own(path))

    def kind(self, path: str) -> Kind | None:
        return self.sources[0].kind(self._own(path)) if self.shows(path) else None

    def identity(self, path: str) -> Hashable:
        return super().identity(self._own(path))

    def origin(self, path: str) -> str:
        return super().origin(self._own(path))

    def children(self, path: str) -> list[str]:
        names = self.sources[0].children(self._own(path))
        if path == "/":
            names = [*names, *(each[1:] for each in self._entries if each.rfind("/") == 0)]
        return [name for name in dict.fromkeys(names) if name and self.shows(join(path, name))]

    def walk(self, path: str = "/", *, follow_links: bool = False) -> Iterator[Entry]:
        if path not in self._entries or self._entries[path].link:
            return Tree.walk(self, path)
        return (entry for each, entry in self._entries.items() if is_within(each, path))

    def attrs(self, path: str) -> dict[str, Any]:
        source, own = self.sources[0], self._own(path)
        attrs = super().attrs(own)
        member = own if self.kind(path) == "array" else join(own, "member")
        for name in _TIDIED:
            words = words_of(attrs, name)
            targets = {word: nearest_array(source, member, word.rstrip(":")) for word in words}
            left = [w for w in words if (to := targets[w]) is None or self.shows(self._shown(to))]
            if left != words:
                del attrs[name]
                if left and name != "grid_mapping":
                    attrs[name] = " ".join(left)
        return attrs

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        """Those that are still in use. The top also gets those that it inherited."""
        declared: dict[str, Dimension] = {}
        for group in [*reversed(list(ancestors(self._root)))] * (path == "/") + [self._own(path)]:
            declared |= super().dimensions(group)
        used = {dim for each in self.array_paths(path) if declared for dim in self.spec(each).dims}
        return {name: dimension for name, dimension in declared.items() if name in used}

    def spec(self, path: str) -> ArraySpec:
        return super().spec(self._own(path))

    def describe(self, path: str) -> Description:
        return super().describe(self._own(path))

    def backing(self, path: str, *, library: bool = False) -> Backing:
        return super().backing(self._own(path), library=library)

    def own_backing(self, path: str) -> Backing:
        return self.sources[0].own_backing(self._own(path))


def pick_object(source: Tree, path: str, *, follow_links: bool = False) -> PickedView:
    """A group as the top of a tree, or an array at the top with those that describe it."""
    try:
        if (kind := source.kind(path)) not in ("group", "array"):
            paths = (entry.path for entry in source.walk())
            raise unknown_name(path[1:], paths, repr(source.location))
        root = path if kind == "group" else split(path)[0]
        return PickedView(source, [path], root=root, follow_links=follow_links)
    except BaseException:
        source.close()
        raise
