"""Attaching and detaching dimension scales, at a cost that does not grow with their users."""

from collections.abc import Iterable

import h5py
import numpy as np
from h5py import h5a, h5d, h5ds, h5s, h5t

from chunkwright.formats.hdf5.libhdf5.capi import call, object_header, pointer

_USERS = b"REFERENCE_LIST"
_USER = np.dtype([("address", "u8"), ("axis", "u4")], align=True)


class Attachments:
    """Holds each changed scale's list of users in memory, until `store` writes it once.

    libhdf5 opens every user of a scale to add or remove one, so it is shown only that one.
    """

    def __init__(self) -> None:
        self._users: dict[str, dict[tuple[int, int], None]] = {}
        """By the path of a scale, the address and the axis of each user, in order."""

    @property
    def pending(self) -> bool:
        return bool(self._users)

    def attach(self, node: h5d.DatasetID, scale: h5d.DatasetID, path: str, axis: int) -> None:
        """`path` is that of the scale."""
        users = self._held(scale, path)
        h5ds.attach_scale(node, scale, axis)
        users.update(_take_users(scale))

    def detach(self, node: h5d.DatasetID, scale: h5d.DatasetID, path: str, axis: int) -> None:
        users, user = self._held(scale, path), (object_header(node).address, axis)
        if user in users:
            del users[user]
            _write_users(scale, [user])
            if h5ds.is_attached(node, scale, axis):
                h5ds.detach_scale(node, scale, axis)
            _take_users(scale)

    def forget(self, path: str) -> None:
        """For a scale that is being deleted."""
        self._users.pop(path, None)

    def store(self, h5: h5py.File) -> None:
        while self._users:
            path, users = self._users.popitem()
            if users:
                _write_users(h5[path].id, users)

    def _held(self, scale: h5d.DatasetID, path: str) -> dict[tuple[int, int], None]:
        if path not in self._users:
            self._users[path] = _take_users(scale)
        return self._users[path]


def _take_users(scale: h5d.DatasetID) -> dict[tuple[int, int], None]:
    if not h5a.exists(scale, _USERS):
        return {}
    attribute = h5a.open(scale, _USERS)
    stored, users = attribute.get_type(), np.zeros(attribute.shape, _USER)
    memory_type = _user_type(stored.get_member_name(0), stored.get_member_name(1))
    call("H5Aread", attribute, memory_type, pointer(users))
    attribute.close()
    h5a.delete(scale, _USERS)
    return dict.fromkeys(users.ravel().tolist())


def _write_users(scale: h5d.DatasetID, users: Iterable[tuple[int, int]]) -> None:
    values, type_id = np.array(list(users), _USER), _user_type(b"dataset", b"dimension")
    attribute = h5a.create(scale, _USERS, type_id, h5s.create_simple(values.shape))
    call("H5Awrite", attribute, type_id, pointer(values))


def _user_type(reference: bytes, axis: bytes) -> h5t.TypeID:
    """An object reference is the object's address."""
    type_id = h5t.create(h5t.COMPOUND, _USER.itemsize)
    type_id.insert(reference, 0, h5t.STD_REF_OBJ)
    type_id.insert(axis, _USER["address"].itemsize, h5t.NATIVE_UINT32)
    return type_id
