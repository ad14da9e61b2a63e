"""Bitfields, in which PyTables and pandas keep booleans.

libhdf5 converts a bitfield to an integer only if it uses all its bits, and PyTables 3.12 uses one.
So a bitfield is read as it is stored, into the unsigned integer that h5py gives as its dtype.
"""

from h5py import h5t


def has_bitfield(stored: h5t.TypeID) -> bool:
    return bool(stored.detect_class(h5t.BITFIELD))


def memory_type(stored: h5t.TypeID) -> h5t.TypeID:
    """The type in which to ask libhdf5 for values of `stored.dtype`."""
    if isinstance(stored, h5t.TypeBitfieldID):
        return stored
    if isinstance(stored, h5t.TypeArrayID) and has_bitfield(stored):
        return h5t.array_create(memory_type(stored.get_super()), stored.get_array_dims())
    if isinstance(stored, h5t.TypeCompoundID) and has_bitfield(stored):
        record = h5t.create(h5t.COMPOUND, stored.get_size())
        for n in range(stored.get_nmembers()):
            member = memory_type(stored.get_member_type(n))
            record.insert(stored.get_member_name(n), stored.get_member_offset(n), member)
        return record
    return h5t.py_create(stored.dtype)
