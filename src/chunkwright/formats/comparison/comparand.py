"""One side of a comparison, read through `Tree` alone. HDF5 extends it to see what is stored."""

from collections.abc import Hashable, Iterator
from functools import cached_property

from chunkwright.formats.convert.links import destination
from chunkwright.model.findings import Note, ValuesToCheck
from chunkwright.model.tree import Entry, Kind, Link, Tree, join


class Comparand:
    """One of the trees that are being compared or checked. Parents are asked about first."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.paths: dict[Hashable, str] = {}
        """By its identity, the path under which each object was first met."""

    def members(self, path: str, *, stored: bool) -> dict[str, str]:
        """The paths of a group's members, by name. `stored` includes those that a format hides."""
        return {name: join(path, name) for name in self.tree.children(path)}

    def kind(self, path: str) -> Kind | None:
        """What `path` names, or None for a link that dangles."""
        return self.tree.kind(path)

    def link(self, path: str) -> Link | None:
        """The link at `path`, if any. Its `file` is empty if it leads into its own file."""
        entry = self._links.get(path)
        link = entry.link if entry and entry.kind == "link" else None
        if link and link.file and not destination(self.tree, path, link).file:
            return link._replace(file="")
        return link

    def identity(self, path: str) -> Hashable:
        """A key that is the same for all paths, in any tree, that lead to one object."""
        entry = self._links.get(path)
        return self.tree.location, entry.link.target if entry and entry.link else path

    def is_home(self, path: str) -> bool:
        """Whether an object lies in the file itself, and not behind a link to another."""
        return True

    def contents(self, path: str) -> Iterator[Note | ValuesToCheck]:
        """Read all of an object but an array's values, which are left to the caller."""
        if self.kind(path) == "array":
            reason = self.obstacle(path)
            yield (
                Note(path, f"was not checked: {reason}")
                if reason
                else ValuesToCheck(path, self.tree.backing(path))
            )

    def obstacle(self, path: str) -> str:
        """Why an array's values cannot be read, or nothing if they can."""
        description = self.tree.describe(path)
        return description.reason if description.route == "unreadable" else ""

    def finish(self) -> None:
        """Raise unless all that was read came from one commit."""

    @cached_property
    def _links(self) -> dict[str, Entry]:
        return {entry.path: entry for entry in self.tree.walk() if entry.link}
