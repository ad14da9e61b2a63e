"""Every ctypes call into libhdf5, and every workaround for libhdf5 or h5py, each with its reason.

h5py has no public name for the base of its identifiers, nor for its lock, so both come from here.
"""

from h5py._objects import ObjectID, phil

from chunkwright.system import process

__all__ = ["ObjectID", "phil"]

# h5py holds its lock while it reads the `data` that it is given, which may be an array of ours.
process.library_locks.append(phil._is_owned)
