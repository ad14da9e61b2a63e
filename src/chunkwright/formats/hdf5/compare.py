"""Two HDF5 files, object by object: everything that a copy must keep, and nothing of its layout."""

import os
from collections.abc import Iterator
from typing import TypeAlias

from h5py import h5a, h5d, h5g, h5l, h5t
from h5py._objects import ObjectID

from chunkwright.errors import CorruptError
from chunkwright.formats.findings import Difference, Equal, Note, Pair, contrast, damage, only_in
from chunkwright.formats.hdf5 import capi, cells
from chunkwright.formats.hdf5.compare_arrays import Held, compare_arrays, type_contrast
from chunkwright.formats.hdf5.compare_cells import same_meanings, show
from chunkwright.formats.hdf5.compare_side import Side
from chunkwright.formats.hdf5.failures import translated
from chunkwright.formats.hdf5.objects import attribute_names, child_path, link_names, resolve, text
from chunkwright.formats.hdf5.reading import require_steady, user_block
from chunkwright.formats.hdf5.tree import Hdf5Tree

_Both: TypeAlias = tuple[ObjectID, ObjectID]

_ITSELF = "the file itself"


def compare_hdf5(first: Hdf5Tree, second: Hdf5Tree) -> Iterator[Difference | Note | Pair | Equal]:
    """A `Pair` can be read until the next item is asked for."""
    a, b = Side(first), Side(second)
    matching = _Matching(a, b)
    # References are compared by the paths of what they point at, so all is matched up first.
    files = f"{a.location!r} and {b.location!r}"
    with translated("compare", files):
        yield from matching.run()
    for path in matching.paths:
        try:
            with translated("compare", f"{path!r} in {files}"):
                yield from _objects(path, a, b)
        except CorruptError as error:
            yield damage(path, error)
    if user_block(a.file) != user_block(b.file):
        yield Difference("/", "structure", "the user blocks before the HDF5 data differ")
    require_steady(a.file)
    require_steady(b.file)


def _objects(path: str, a: Side, b: Side) -> Iterator[Difference | Note | Pair | Equal]:
    x, y = a.open(path), b.open(path)
    if isinstance(x, h5d.DatasetID):
        yield from compare_arrays(Held(path, a, x), Held(path, b, y))
    elif isinstance(x, h5t.TypeID) and (types := type_contrast(x, y)):
        yield Difference(path, "type", f"it is {types}")
    yield from _attributes(path, a, x, b, y)
    if (comments := (capi.comment(x), capi.comment(y)))[0] != comments[1]:
        yield contrast(path, "attribute", "its comment", *map(repr, map(text, comments)))


class _Matching:
    """Pairs each object of one file with the object that the same path leads to in the other."""

    def __init__(self, a: Side, b: Side) -> None:
        self._a, self._b = a, b
        self.paths: list[str] = []
        self._linked: list[str] = []
        """Paths that end in a link. They wait, so that objects go by their own names."""

    def run(self) -> Iterator[Difference | Note]:
        yield from self._descend("/", (self._a.root, self._b.root))
        for path in self._linked:
            yield from self._follow(path)

    def _descend(self, top: str, nodes: _Both) -> Iterator[Difference]:
        stack: list[Iterator[Difference | tuple[str, _Both]]] = [iter([(top, nodes)])]
        while stack:
            item = next(stack[-1], None)
            if item is None:
                stack.pop()
            elif isinstance(item, Difference):
                yield item
            else:
                stack.append(self._match(*item))

    def _match(self, path: str, nodes: _Both) -> Iterator[Difference | tuple[str, _Both]]:
        x, y = nodes
        if _noun(x) != _noun(y):
            yield contrast(path, "structure", "it", _noun(x), _noun(y))
            return
        earlier = self._a.path_of(x), self._b.path_of(y)
        if earlier[0] != earlier[1]:
            names = (f"another name for {p!r}" if p else "an object of its own" for p in earlier)
            yield contrast(path, "link", "it", *names)
        elif earlier[0] is None:
            self._a.remember(x, path)
            self._b.remember(y, path)
            self.paths.append(path)
            if isinstance(x, h5g.GroupID):
                yield from self._members(path, x, y)

    def _members(
        self, parent: str, x: h5g.GroupID, y: h5g.GroupID
    ) -> Iterator[Difference | tuple[str, _Both]]:
        ours, theirs = dict.fromkeys(link_names(x)), dict.fromkeys(link_names(y))
        for name in ours | theirs:
            path = child_path(parent, name)
            if name not in ours or name not in theirs:
                yield only_in(path, "structure", "it", first=name in ours)
            elif x.links.get_info(name).type == y.links.get_info(name).type == h5l.TYPE_HARD:
                yield path, (self._a.open(path, x, name), self._b.open(path, y, name))
            else:
                self._linked.append(path)

    def _follow(self, path: str) -> Iterator[Difference | Note]:
        parent, _, last = path.rpartition("/")
        name = last.encode("utf-8", "surrogateescape")
        groups = self._a.open(parent or "/"), self._b.open(parent or "/")
        kinds = {group.links.get_info(name).type for group in groups}
        links = [_link(self._a, groups[0], name), _link(self._b, groups[1], name)]
        if links[0] == links[1] and links[0].endswith(_ITSELF):
            return  # A copy that is yet to be published cannot be found by its own name.
        x, y = (resolve(group, name) for group in groups)
        if x is None and y is None and links[0] == links[1]:
            if kinds == {h5l.TYPE_EXTERNAL}:
                yield Note(path, f"is {links[0]}, which is missing for both files")
        elif x is None or y is None:
            states = [" that dangles" if node is None else "" for node in (x, y)]
            yield contrast(path, "link", "it", *map(str.__add__, links, states))
        elif kinds == {h5l.TYPE_HARD, h5l.TYPE_SOFT} and all(
            side.is_home(group) for side, group in zip((self._a, self._b), groups, strict=True)
        ):
            yield contrast(path, "link", "it", *links)
        elif self._a.identify(x) != self._b.identify(y):
            yield from self._descend(path, (x, y))


def _noun(node: ObjectID) -> str:
    if isinstance(node, h5g.GroupID):
        return "a group"
    return "an array" if isinstance(node, h5d.DatasetID) else "a type"


def _link(side: Side, group: h5g.GroupID, name: bytes) -> str:
    """The folder of a linked file is left out, since a copy elsewhere must name another."""
    kind = group.links.get_info(name).type
    if kind == h5l.TYPE_SOFT:
        return f"a soft link to {text(group.links.get_val(name))!r}"
    if kind == h5l.TYPE_EXTERNAL:
        file, path = map(text, group.links.get_val(name))
        if file == os.path.basename(side.identify.home) and side.is_home(group):
            return f"a link to {path!r} in {_ITSELF}"
        return f"a link to {path!r} in {os.path.basename(file)!r}"
    return "a hard link" if kind == h5l.TYPE_HARD else "a user-defined link"


def _attributes(path: str, a: Side, x: ObjectID, b: Side, y: ObjectID) -> Iterator[Difference]:
    ours, theirs = (dict(attribute_names(node, node.get_create_plist())) for node in (x, y))
    for name in ours | theirs:
        subject = f"attribute {text(name)!r}"
        if name not in ours or name not in theirs:
            yield only_in(path, "attribute", subject, first=name in ours)
            continue
        old, new = h5a.open(x, name), h5a.open(y, name)
        type_id = old.get_type()
        if types := type_contrast(type_id, new.get_type()):
            yield Difference(path, "attribute", f"the type of {subject} is {types}")
            continue
        with (
            cells.attribute_cells(old, type_id) as these,
            cells.attribute_cells(new, type_id) as those,
        ):
            namers = a.namer(x), b.namer(y)
            if old.shape != new.shape:
                yield contrast(path, "attribute", f"the shape of {subject}", old.shape, new.shape)
            elif not same_meanings(type_id, these, those, namers):
                shown = show(type_id, these, namers[0]), show(type_id, those, namers[1])
                yield contrast(path, "attribute", subject, *shown)
