"""What groups and datasets share. Each hands its calls to h5py's object, in a handle."""

import posixpath
from collections.abc import ItemsView, Iterator, KeysView, MutableMapping, ValuesView
from operator import attrgetter
from typing import Any, ClassVar, NoReturn

import numpy as np

from chunkwright.arrays.held_session import Handle, lent_handle
from chunkwright.errors import UnsupportedError
from chunkwright.formats.h5py_objects import kind_of, stock


def unsupported(feature: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(f"the stand-in for h5py does not support {feature}. {remedy}")


def forwarded(name: str) -> Any:
    """A property that h5py's object answers."""
    get = attrgetter(name)
    return property(lambda self: self._handle.read(get), doc=f"As h5py's `{name}`.")


def unwrapped(value: Any) -> Any:
    """h5py's own object in place of one of ours."""
    return value._handle.read(lambda node: node) if isinstance(value, HLObject) else value


def loaded(data: Any, dtype: Any = None) -> Any:
    """Read a lazy array now, while no lock is held that its threads may need."""
    lazy = hasattr(data, "__array__") and not isinstance(data, np.ndarray | np.generic)
    return (
        np.asarray(data, getattr(dtype, "dtype", dtype) if kind_of(dtype) else dtype)
        if lazy
        else data
    )


class HLObject:
    """A group or a dataset."""

    _classes: ClassVar[dict[str | None, Any]] = {}
    """Ours, by the names of h5py's."""
    _kind: ClassVar[str]
    """The name of the class of h5py's object."""

    def __init_subclass__(cls) -> None:
        HLObject._classes.setdefault(cls.__name__, cls)

    def __init__(self, bind: Any) -> None:
        """`bind` is an identifier that h5py's low-level functions have made of an `id` of ours."""
        self._handle = bind if isinstance(bind, Handle) else lent_handle(stock(self._kind)(bind))
        self._hash: int | None = None

    ref = forwarded("ref")

    @property
    def name(self) -> Any:
        return self._handle.read(attrgetter("name")) if self else None

    @property
    def file(self) -> Any:
        handle, File = self._handle, self._classes["File"]
        if self._is_home:
            return File(Handle(handle.opening, ()))
        return File(handle.read(attrgetter("file.filename")))

    @property
    def parent(self) -> Any:
        if (name := self.name) is None:
            raise ValueError("Parent of an anonymous object is undefined")
        return self.file[posixpath.dirname(name)]

    @property
    def attrs(self) -> "AttributeManager":
        return AttributeManager(self)

    @property
    def id(self) -> Any:
        """h5py's own identifier. What is done through it is part of the transaction."""
        return self._handle.lend(attrgetter("id"))

    @property
    def regionref(self) -> "_Regions":
        return _Regions(self._handle)

    def __bool__(self) -> bool:
        return self._handle.is_open

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, HLObject):
            return NotImplemented
        return self is other or bool(self and other and unwrapped(self) == unwrapped(other))

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = self._handle.read(self._handle.session.held_tree.address)
        return self._hash

    def __repr__(self) -> str:
        return self._handle.read(repr) if self else f"<Closed HDF5 {self._kind.lower()}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("h5py objects cannot be pickled")

    @property
    def _is_home(self) -> bool:
        """False for an object that an external link has led to."""
        return self._handle.read(lambda node: self._handle.session.held_tree.is_home(node))

    def _wrapped(self, found: Any, step: Any) -> Any:
        """Within a call: ours in place of an object or a class of h5py's. `step` led to it."""
        if (kind := kind_of(found)) == "Datatype" and not isinstance(found, type):
            found._opening = self._handle.opening  # Like any object, it keeps its file open.
            return self._handle.lend(lambda _: found)
        if kind not in self._classes:
            return found
        ours = self._classes[kind]
        return ours if isinstance(found, type) else ours(self._handle.child(found, step))


class _Regions:
    """Makes region references, and tells their shapes."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __getitem__(self, key: Any) -> Any:
        # The selection is stored in the file.
        return self._handle.change(lambda node: node.regionref[key])

    def shape(self, ref: Any) -> Any:
        return self._handle.read(lambda node: node.regionref.shape(ref))

    def selection(self, ref: Any) -> Any:
        return self._handle.read(lambda node: node.regionref.selection(ref))


class _Keys(KeysView[Any]):
    _mapping: Any

    def __reversed__(self) -> Iterator[Any]:
        yield from reversed(list(self))

    def __repr__(self) -> str:
        return f"<KeysViewHDF5 {list(self)}>"


class _Values(ValuesView[Any]):
    _mapping: Any

    def __iter__(self) -> Iterator[Any]:
        return map(self._mapping.get, self._mapping)

    def __reversed__(self) -> Iterator[Any]:
        return map(self._mapping.get, reversed(list(self._mapping)))

    def __contains__(self, value: object) -> bool:
        return any(value == each for each in self)


class _Items(ItemsView[Any, Any]):
    _mapping: Any

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return ((name, self._mapping.get(name)) for name in self._mapping)

    def __reversed__(self) -> Iterator[tuple[Any, Any]]:
        return ((name, self._mapping.get(name)) for name in reversed(list(self._mapping)))

    def __contains__(self, item: Any) -> bool:
        name, value = item
        return name in self._mapping and bool(value == self._mapping.get(name))


class Members(MutableMapping[Any, Any]):
    """A mapping in which a link that leads nowhere has the value None.

    h5py's own views hold its lock for the whole of a loop, which would stop our threads.
    """

    def keys(self) -> _Keys:
        return _Keys(self)

    def values(self) -> _Values:
        return _Values(self)

    def items(self) -> _Items:
        return _Items(self)

    def _ipython_key_completions_(self) -> list[Any]:
        return sorted(self)


class AttributeManager(Members):
    """The attributes of an object."""

    def __init__(self, parent: HLObject) -> None:
        self._handle = parent._handle

    def __getitem__(self, name: Any) -> Any:
        return self._handle.read(lambda node: node.attrs[name])

    def __setitem__(self, name: Any, value: Any) -> None:
        self.create(name, value)

    def __delitem__(self, name: Any) -> None:
        self._handle.change(lambda node: node.attrs.__delitem__(name))

    def __contains__(self, name: object) -> bool:
        return self._handle.read(lambda node: name in node.attrs)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._handle.read(lambda node: list(node.attrs)))

    def __len__(self) -> int:
        return self._handle.read(lambda node: len(node.attrs))

    def __repr__(self) -> str:
        if not self._handle.is_open:
            return "<Attributes of closed HDF5 object>"
        return f"<Attributes of HDF5 object at {id(self._handle)}>"

    def create(self, name: Any, data: Any, shape: Any = None, dtype: Any = None) -> None:
        dtype = unwrapped(dtype)
        data = loaded(data, dtype)
        self._handle.change(lambda node: node.attrs.create(name, data, shape, dtype))

    def modify(self, name: Any, value: Any) -> None:
        self._handle.change(lambda node: node.attrs.modify(name, value))

    def get_id(self, name: Any) -> Any:
        return self._handle.lend(lambda node: node.attrs.get_id(name))
