"""Small stores on S3: written by us, and read by zarr-python."""

import numpy as np
import zarr

import chunkwright as cw

VALUES = np.arange(1, 9)


def upload(url, values=VALUES, mode="w", **options):
    with cw.open(url, mode) as file:
        file.create_array("a", data=values, **{"chunks": (4,), **options})


def stock_values(s3):
    store = zarr.storage.ObjectStore(s3.client(), read_only=True)
    return zarr.open_group(store, mode="r")["a"][...].tolist()
