"""Every ctypes call into libhdf5, and every workaround for libhdf5 or h5py, each with its reason.

h5py has no public name for the base of its identifiers, nor for its lock, so both come from here.
"""

from h5py._objects import ObjectID, phil

__all__ = ["ObjectID", "phil"]
