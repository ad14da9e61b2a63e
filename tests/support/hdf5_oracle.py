"""Stock h5py as the judge of whether two HDF5 files differ in anything but their layout."""

import h5py
import hdf5plugin  # noqa: F401  It lets h5py decode the filters that it does not bring.
import numpy as np
from h5py import h5a, h5d, h5o, h5s

_MOST_CELLS = 10**8


def assert_same_hdf5(path, original, *, followed=False):
    """With `followed`, what `original` keeps in other files must lie in `path` itself."""
    with h5py.File(path) as found, h5py.File(original) as expected:
        assert found.userblock_size == expected.userblock_size
        with open(path, "rb") as ours, open(original, "rb") as theirs:
            assert ours.read(found.userblock_size) == theirs.read(found.userblock_size)
        _Judge(followed).run(found["/"], expected["/"])


class _Judge:
    def __init__(self, followed):
        self.followed = followed
        self.copies = {}
        self.pairs = []

    def run(self, found, expected):
        waiting = [(found, expected)]
        while waiting:
            ours, theirs = waiting.pop()
            if _key(theirs) in self.copies:
                assert _key(ours) == self.copies[_key(theirs)], f"{theirs.name} is no longer shared"
                continue
            assert type(ours) is type(theirs), theirs.name
            self.copies[_key(theirs)] = _key(ours)
            self.pairs.append((ours, theirs))
            if isinstance(theirs, h5py.Group):
                waiting += self.members(ours, theirs)
        assert len(set(self.copies.values())) == len(self.copies)
        for ours, theirs in self.pairs:
            self.attributes(ours, theirs)
            if isinstance(theirs, h5py.Dataset):
                self.array(ours, theirs)
            elif isinstance(theirs, h5py.Datatype):
                assert ours.id.equal(theirs.id)

    def members(self, ours, theirs):
        orders = [group.id.get_create_plist().get_link_creation_order() for group in (ours, theirs)]
        assert orders[0] == orders[1]
        assert list(ours.id) == list(theirs.id)
        for name in theirs.id:
            new, old = ours.id.links.get_info(name), theirs.id.links.get_info(name)
            target = _get(theirs, name)
            assert (_get(ours, name) is None) == (target is None), name
            assert new.cset == old.cset
            if self.followed and new.type == h5py.h5l.TYPE_HARD:
                yield _get(ours, name), target
                continue
            assert new.type == old.type, name
            if old.type == h5py.h5l.TYPE_SOFT:
                assert ours.id.links.get_val(name) == theirs.id.links.get_val(name)
            elif old.type == h5py.h5l.TYPE_EXTERNAL:
                assert not self.followed
                assert ours.id.links.get_val(name)[1] == theirs.id.links.get_val(name)[1]
            if target is not None and old.type != h5py.h5l.TYPE_SOFT:
                yield _get(ours, name), target

    def attributes(self, ours, theirs):
        orders = [node.id.get_create_plist().get_attr_creation_order() for node in (ours, theirs)]
        assert orders[0] == orders[1]
        assert list(ours.attrs) == list(theirs.attrs), theirs.name
        for name in theirs.attrs:
            raw = name.encode() if isinstance(name, str) else name
            new, old = h5a.open(ours.id, raw), h5a.open(theirs.id, raw)
            assert h5a.get_info(new).cset == h5a.get_info(old).cset
            assert new.shape == old.shape
            self.types(new.get_type(), old.get_type())
            if old.shape is not None and _is_fixed(old.get_type()):
                assert _attribute_bytes(new) == _attribute_bytes(old), (theirs.name, name)
            elif old.shape is not None:
                self.values(ours.attrs[name], ours, theirs.attrs[name], theirs)

    def types(self, new, old):
        assert new.equal(old)
        if isinstance(old, h5py.h5t.TypeStringID):
            assert (new.get_cset(), new.get_strpad()) == (old.get_cset(), old.get_strpad())
        assert new.committed() == old.committed()
        if old.committed():
            assert self.copies.setdefault(_key(old), _key(new)) == _key(new)

    def array(self, ours, theirs):
        assert (ours.shape, ours.maxshape) == (theirs.shape, theirs.maxshape), theirs.name
        self.types(ours.id.get_type(), theirs.id.get_type())
        new, old = ours.id.get_create_plist(), theirs.id.get_create_plist()
        assert new.fill_value_defined() == old.fill_value_defined(), theirs.name
        assert new.get_fill_time() == old.get_fill_time(), theirs.name
        if old.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
            self.values(ours.fillvalue, ours, theirs.fillvalue, theirs)
        assert ours.is_virtual == (theirs.is_virtual and not self.followed)
        if not theirs.size or (theirs.is_virtual and theirs.size > _MOST_CELLS):
            return
        try:
            expected = _array_bytes(theirs) if _is_fixed(theirs.id.get_type()) else theirs[...]
        except OSError:
            assert ours.external == theirs.external
            assert _stored_chunks(ours) == _stored_chunks(theirs)
            return
        if isinstance(expected, bytes):
            assert _array_bytes(ours) == expected, theirs.name
        else:
            self.values(ours[...], ours, expected, theirs)

    def values(self, found, ours, expected, theirs):
        assert type(found) is type(expected), theirs.name
        if isinstance(expected, h5py.Reference):
            self.references(found, ours.file, expected, theirs.file)
        elif isinstance(expected, str | bytes):
            assert found == expected, theirs.name
        elif expected.dtype.names:
            for name in expected.dtype.names:
                self.values(found[name], ours, expected[name], theirs)
        elif expected.dtype.hasobject:
            assert found.shape == expected.shape
            for new, old in zip(found.flat, expected.flat, strict=True):
                self.values(new, ours, old, theirs)
        else:
            assert (found.shape, found.tobytes()) == (expected.shape, expected.tobytes())

    def references(self, new, ours, old, theirs):
        try:
            target = theirs[old]
        except (KeyError, ValueError, OSError):
            target = None
        if target is None or target.name is None:
            assert not new
            return
        assert _key(ours[new]) == self.copies[_key(target)]
        if isinstance(old, h5py.RegionReference):
            assert ours.regionref.selection(new) == theirs.regionref.selection(old)
            np.testing.assert_array_equal(ours[new][new], target[old])


def _key(node):
    info = h5o.get_info(node.id if isinstance(node, h5py.HLObject) else node)
    return info.fileno, info.addr


def _get(group, name):
    try:
        node = h5o.open(group.id, name)
    except (KeyError, RuntimeError, OSError):
        return None
    kinds = {h5d.DatasetID: h5py.Dataset, h5py.h5g.GroupID: h5py.Group}
    return kinds.get(type(node), h5py.Datatype)(node)


def _is_fixed(type_id):
    try:
        return not type_id.dtype.hasobject
    except (TypeError, ValueError):
        return True


def _attribute_bytes(attribute):
    values = np.zeros(attribute.shape, f"V{attribute.get_type().get_size()}")
    if values.size:
        attribute.read(values, attribute.get_type())
    return values.tobytes()


def _array_bytes(array):
    values = np.zeros(array.shape, f"V{array.id.get_type().get_size()}")
    array.id.read(h5s.ALL, h5s.ALL, values, array.id.get_type())
    return values.tobytes()


def _stored_chunks(array):
    if array.chunks is None:
        return None
    dcpl = array.id.get_create_plist()
    corners = []
    array.id.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
    filters = [dcpl.get_filter(index) for index in range(dcpl.get_nfilters())]
    return filters, {corner: array.id.read_direct_chunk(corner) for corner in corners}
