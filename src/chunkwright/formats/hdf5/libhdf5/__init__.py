"""Every ctypes call into libhdf5, and every workaround for its behaviour."""
