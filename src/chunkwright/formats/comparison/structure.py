"""Go through two trees side by side, or through one, by names, links and second names."""

from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial

from chunkwright.errors import CorruptError
from chunkwright.formats.comparison.comparand import Comparand
from chunkwright.formats.comparison.rules import Rules
from chunkwright.formats.convert.cf_tree import conversion_source
from chunkwright.formats.convert.links import destination
from chunkwright.formats.convert.specs import target_path
from chunkwright.model.findings import Difference, Finding, Note, contrast, damage, only_in
from chunkwright.model.messages import listing
from chunkwright.model.tree import Link, Tree, split

_NOUNS = {"group": "a group", "array": "an array", "type": "a type", None: "nothing"}


def compare_structure(
    first: Tree, second: Tree, ignored: Callable[[str], Collection[str]] = lambda path: ()
) -> Iterator[Finding]:
    """Yield how two trees differ, and the arrays whose values are yet to be compared.

    Those can be read until the next item is asked for. `ignored` gives the attributes of an object
    that may differ.
    """
    a = _comparand(conversion_source(first, second.format))
    b = _comparand(conversion_source(second, first.format))
    rules_type = Rules
    if type(a) is type(b) is not Comparand:
        from chunkwright.formats.comparison.hdf5.rules import Hdf5Rules

        rules_type = Hdf5Rules
    rules = rules_type(a, b)
    rules.ignored = ignored
    # References are compared by the paths of what they point at, so all is matched up first.
    matching = _Matching(rules)
    yield from matching.run()
    for paths in matching.pairs.values():
        yield from _past_damage(rules.objects, *paths)
    yield from rules.files()
    a.finish()
    b.finish()


def check_structure(tree: Tree) -> Iterator[Finding]:
    """Read every object, going on past damage, and yield the arrays that are yet to be decoded.

    What lies in other files is only looked for.
    """
    side, waiting = _comparand(tree), ["/"]
    while waiting:
        path = waiting.pop()
        try:
            if link := side.link(path):
                if link.file and side.kind(path) is None:
                    yield Note(path, f"links to {link.target!r} in {link.file!r}, which is missing")
            elif side.paths.setdefault(side.identity(path), path) == path:
                if side.kind(path) == "group":
                    waiting += reversed(side.members(path, stored=True).values())
                yield from side.contents(path)
                if tree.format.startswith("zarr") and side.kind(path) == "group":
                    yield from _check_consolidated(tree, path)
        except CorruptError as error:
            yield damage(path, error)
    side.finish()


def _check_consolidated(tree: Tree, path: str) -> Iterator[Finding]:
    from chunkwright.formats.zarr.staleness import stale_entries
    from chunkwright.formats.zarr.tree import ZarrTree

    if isinstance(tree, ZarrTree) and (faults := stale_entries(tree._open(), tree._folder(path))):
        yield Difference(
            path,
            "structure",
            f"has stale consolidated metadata, which xarray goes by: {listing(faults)}. Run the "
            "last update again, or call zarr.consolidate_metadata on the group",
        )


def _comparand(tree: Tree) -> Comparand:
    if tree.format in ("hdf5", "netcdf4"):
        from chunkwright.formats.comparison.hdf5.comparand import Hdf5Comparand
        from chunkwright.formats.hdf5.tree import Hdf5Based

        if isinstance(tree, Hdf5Based):
            return Hdf5Comparand(tree)
    return Comparand(tree)


def _past_damage(
    step: Callable[..., Iterator[Finding]], path: str, *rest: str
) -> Iterator[Finding]:
    """Run one step. Damage that it meets becomes a finding, so that the rest can go on."""
    try:
        yield from step(path, *rest)
    except CorruptError as error:
        yield damage(path, error)


class _Matching:
    """Pairs each object of one tree with the object that the same names lead to in the other."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._a, self._b = rules, rules.a, rules.b
        self.pairs: dict[tuple[Hashable, Hashable], tuple[str, str]] = {}
        """The paths of two objects, by their identities."""
        self._waiting: list[tuple[str, str]] = []
        self._linked: list[tuple[str, str]] = []
        """Paths that end in a link. They come last, so that objects go by their own names."""
        self._unmatched: list[tuple[Comparand, str]] = []

    def run(self) -> Iterator[Finding]:
        self._start()
        yield from self._descend()
        for paths in self._linked:
            yield from _past_damage(self._follow, *paths)
            yield from self._descend()
        for side, path in self._unmatched:
            yield from _past_damage(partial(self._alone, side), path)

    def _start(self) -> None:
        """Pair the tops. A store that is one bare array has a group round it in other formats."""
        a, b = self._a, self._b
        tops = target_path(b.tree, "/", a.tree.format), target_path(a.tree, "/", b.tree.format)
        self._waiting.append(tops)
        for side, top in zip((a, b), tops, strict=True):
            if top != "/":
                members = list(side.members("/", stored=False).values())
                others = [path for path in members if path != top]
                others += ["/"] * bool(side.tree.attrs("/"))
                self._unmatched += [(side, path) for path in others]
                if top not in members:
                    self._waiting = [("/", "/")]

    def _descend(self) -> Iterator[Finding]:
        while self._waiting:
            yield from _past_damage(self._match, *self._waiting.pop())

    def _match(self, path: str, b_path: str) -> Iterator[Difference]:
        a, b = self._a, self._b
        kinds = a.kind(path), b.kind(b_path)
        if kinds[0] != kinds[1]:
            yield contrast(path, "structure", "it", *map(_NOUNS.get, kinds))
            return
        x, y = a.identity(path), b.identity(b_path)
        earlier = a.paths.get(x), b.paths.get(y)
        if earlier[0] != earlier[1] and not self._rules.converted:
            names = (f"another name for {p!r}" if p else "an object of its own" for p in earlier)
            yield contrast(path, "link", "it", *names)
        elif (x, y) not in self.pairs:
            self.pairs[x, y] = path, b_path
            a.paths.setdefault(x, path)
            b.paths.setdefault(y, path)
            if kinds[0] == "group":
                yield from self._members(path, b_path)

    def _members(self, path: str, b_path: str) -> Iterator[Difference]:
        a, b, stored = self._a, self._b, self._rules.as_stored(path)
        ours, theirs = a.members(path, stored=stored), b.members(b_path, stored=stored)
        if self._rules.converted:
            ours, theirs = _renamed(ours, a, theirs, b), _renamed(theirs, b, ours, a)
        direct: list[tuple[str, str]] = []
        for name in ours | theirs:
            if name in ours and name in theirs:
                linked = a.link(ours[name]) or b.link(theirs[name])
                (self._linked if linked else direct).append((ours[name], theirs[name]))
            elif self._rules.converted:
                self._unmatched.append((a, ours[name]) if name in ours else (b, theirs[name]))
            else:
                yield only_in(ours.get(name) or theirs[name], "structure", "it", first=name in ours)
        self._waiting += reversed(direct)

    def _follow(self, path: str, b_path: str) -> Iterator[Difference | Note]:
        a, b = self._a, self._b
        links = a.link(path), b.link(b_path)
        shown = [_show_link(link) for link in links]
        files = {link.file for link in links if link}
        home = a.is_home(split(path)[0]) and b.is_home(split(b_path)[0])
        if links[0] == links[1] and home and not any(files):
            return  # What it leads to is compared under its own name.
        dangling = a.kind(path) is None, b.kind(b_path) is None
        if all(dangling) and shown[0] == shown[1]:
            if any(files):
                yield Note(path, f"is {shown[0]}, which is missing for both files")
        elif any(dangling):
            states = (" that dangles" * each for each in dangling)
            yield contrast(path, "link", "it", *map(str.__add__, shown, states))
        elif None in links and files == {None} and home and not self._rules.converted:
            yield contrast(path, "link", "it", *shown)
        elif (
            self._rules.converted
            and home
            and links[0]
            and links[1]
            and (destination(a.tree, path, links[0]) == destination(b.tree, b_path, links[1]))
        ):
            return  # Both lead to one object in a third file.
        elif a.identity(path) != b.identity(b_path):
            self._waiting.append((path, b_path))

    def _alone(self, side: Comparand, path: str) -> Iterator[Difference | Note]:
        """Report an object that one tree lacks: only as a note if no conversion would carry it."""
        kind = None if side.link(path) else side.kind(path)
        if kind == "type":
            return
        spec = side.tree.spec(path) if kind == "array" else None
        valueless = spec and (spec.null or "ref" in (spec.dtype.metadata or {}))
        if kind is None or valueless or side.identity(path) in side.paths:
            yield Note(path, "was left out: a conversion or a join does not carry such objects")
        else:
            yield only_in(path, "structure", "it", first=side is self._a)


def _renamed(
    ours: dict[str, str], side: Comparand, theirs: dict[str, str], other: Comparand
) -> dict[str, str]:
    """Members by the names that they have in the other tree, whose format may not allow theirs."""
    renamed: dict[str, str] = {}
    for name, path in ours.items():
        legal = target_path(side.tree, f"/{name}", other.tree.format)[1:]
        taken = name in theirs or legal in ours or legal in renamed
        renamed[name if taken else legal] = path
    return renamed


def _show_link(link: Link | None) -> str:
    """Describe a link, without its file's folder, since a copy elsewhere must name another."""
    if link is None:
        return "a hard link"
    if link.file is None:
        return f"a soft link to {link.target!r}"
    file = repr(link.file.rpartition("/")[2]) if link.file else "the file itself"
    return f"a link to {link.target!r} in {file}"
