"""Combined sources for a reader, who asks after every read whether they have changed."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

from chunkwright.model.tree import Tree
from chunkwright.storage.stamps import Stamps, stamp
from chunkwright.views.options import SourceOptions
from chunkwright.views.sources import Source, view_of
from chunkwright.views.view import FileView, View


class LiveView(View):
    """It tells whether it is stale at the cost of the few open files, however many there are.

    An open file knows of a later commit, and one that is opened again is compared with its stamp.
    So a change shows before any value is read from the changed file. A refresh combines anew.
    """

    def __init__(
        self, sources: Sequence[Source], options: SourceOptions, *, sample: bool = False
    ) -> None:
        """With `sample`, a join may put off the checks of a file until it is read."""
        self._given, self._options, self._sample = sources, options, sample
        self._combine()

    def _combine(self) -> None:
        watch = _Watch(several=len(self._given) > 1)
        watch.stamps.add(each for each in self._given if isinstance(each, str))
        parts = [
            _WatchedFile(each, watch, presumable=self._sample)
            if isinstance(each, str)
            else copy.deepcopy(each)
            for each in self._given
        ]
        super().__init__(view_of(parts, self._options))
        self._watch = watch
        self._others = [part for part in parts if not isinstance(part, _WatchedFile)]
        self.native_order = self.format in ("netcdf3", "zarr3")

    def stale(self) -> bool:
        trees = (*self._watch.open.copy().values(), *self._others)
        return self._watch.changed or any(tree.stale() for tree in trees)

    def refresh(self) -> None:
        self._watch.changed = True  # Until they can be combined again.
        self.close()
        self._combine()


class _Watch:
    def __init__(self, *, several: bool) -> None:
        self.kinds: dict[Hashable, Any] | None = {} if several else None
        self.open: dict[FileView, Tree] = {}
        self.stamps = Stamps()
        self.changed = False


class _WatchedFile(FileView):
    def __init__(self, location: str, watch: _Watch, *, presumable: bool) -> None:
        super().__init__(location, watch.stamps, watch.kinds)
        self.presumable = presumable
        self._watch, self._opened = watch, False
        self._stamps.add([self.location])

    def source_of(self, path: str) -> Tree:
        tree, watch = super().source_of(path), self._watch
        if self not in watch.open:
            watch.open[self] = tree
            if self._opened and stamp(self.location) != self._stamps[self.location]:
                watch.changed = True
            self._opened = True
        return tree

    def release(self) -> None:
        tree = self._watch.open.pop(self, None)
        if tree is not None and self._owner.is_current and tree.stale():
            self._watch.changed = True
        super().release()
