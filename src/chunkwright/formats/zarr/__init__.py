"""Zarr 2 and 3. Metadata is read and written here; zarr-python serves only unknown codecs."""
