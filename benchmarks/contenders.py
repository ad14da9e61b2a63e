"""How we and each peer read or rechunk the array "a", at the best settings that we know.

Readers take a path. Rechunkers are commands, which get the target's path when they run.
"""

import h5py
import zarr

import chunkwright as cw
from benchmarks.fields import DIMS
from benchmarks.harness import CORES, Command, chunkwright, script


def read_ours(path, key=...):
    with cw.open(path) as file:
        return file["a"][key]


def read_h5py(path, key=...):
    with h5py.File(path) as file:
        return file["a"][key]


def read_hidefix(path):
    import hidefix

    array = hidefix.Index(str(path)).dataset("a")
    return array[tuple(slice(0, int(length)) for length in array.shape())]


def read_zarr_python(path):
    return zarr.open_array(path, path="a", mode="r")[...]


def read_zarrs(path):
    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        return read_zarr_python(path)


def read_tensorstore(path):
    import tensorstore

    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/a"}}
    return tensorstore.open(spec).result().read().result()


def _by_dim(pattern, chunks):
    return [pattern.format(dim, length) for dim, length in zip(DIMS, chunks, strict=True)]


def rechunk_ours(source, chunks, *options):
    return chunkwright("rechunk", "--chunks", ",".join(_by_dim("{}={}", chunks)), *options, source)


def nccopy(source, chunks, level=4):
    """Its chunk cache holds the whole output. With less, it encodes each chunk many times."""
    shape = ",".join(_by_dim("{}/{}", chunks))
    # Without -M it ignores a chunk shape of under 8 kB.
    options = ["-M", 1, "-d", level, "-s", "-h", "1G", "-e", 5003]
    return Command("nccopy", "-c", shape, *options, source)


def h5repack(source, chunks):
    """Its buffer, in MiB, holds the whole array. With less, it decodes each map many times."""
    layout = f"a:CHUNK={'x'.join(map(str, chunks))}"
    return Command("h5repack", "-l", layout, source, H5TOOLS_BUFSIZE=1024)


def ncks(source, chunks):
    options = ["-h", "-4", "-L", 4, "--no_tmp_fl", "--cnk_csh=1000000000"]
    return Command("ncks", *options, *_by_dim("--cnk_dmn={},{}", chunks), source)


def xarray_to_netcdf(source, chunks):
    program = f"""
import sys, xarray
with xarray.open_dataset(sys.argv[1], decode_cf=False) as data:
    encoding = dict(zlib=True, complevel=4, chunksizes={chunks})
    data.load().to_netcdf(sys.argv[2], encoding=dict(a=encoding))
"""
    return script(program, source)


def xarray_to_zarr(source, chunks):
    """It loads the whole array, and writes through zarrs."""
    program = f"""
import sys, xarray, zarr
zarr.config.set({{"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}})
with xarray.open_dataset(sys.argv[1], decode_cf=False) as data:
    data.load().drop_encoding().to_zarr(
        sys.argv[2], encoding=dict(a=dict(chunks={chunks})), zarr_format=3, consolidated=False
    )
"""
    return script(program, source)


def dask_to_zarr(source, chunks):
    """Dask takes no budget on threads, so it uses what it likes."""
    program = f"""
import sys, xarray, zarr
zarr.config.set({{"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}})
with xarray.open_dataset(sys.argv[1], decode_cf=False, chunks=dict(time=500)) as data:
    strips = data.drop_encoding().chunk(time=-1, lat={chunks[1]}, lon=-1)
    strips.to_zarr(
        sys.argv[2], encoding=dict(a=dict(chunks={chunks})), zarr_format=3, consolidated=False
    )
"""
    return script(program, source)


def tensorstore(source, chunks, strips=1):
    """It holds one strip of lat at a time, and syncs each file that it writes."""
    program = f"""
import math, sys, tensorstore as ts
def spec(path):
    return dict(driver="zarr3", kvstore=dict(driver="file", path=path + "/a"))
source = ts.open(spec(sys.argv[1])).result()
target = ts.open(
    spec(sys.argv[2]), create=True, dtype=source.dtype, shape=source.shape, codec=source.codec,
    chunk_layout=ts.ChunkLayout(chunk_shape={chunks}),
).result()
step = math.ceil(source.shape[1] / {chunks[1]} / {strips}) * {chunks[1]}
for start in range(0, source.shape[1], step):
    strip = slice(None), slice(start, min(start + step, source.shape[1]))
    values = source[strip].read().result()
    target[strip].write(values, can_reference_source_data_indefinitely=True).result()
    del values
"""
    return script(program, source)


def cubed(source, chunks, memory):
    program = f"""
import os, sys, tempfile, cubed, zarr
zarr.config.set({{"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}})
with tempfile.TemporaryDirectory(dir=os.path.dirname(sys.argv[2])) as scratch:
    spec = cubed.Spec(
        work_dir=scratch, allowed_mem="{memory}", executor_name="threads",
        executor_options=dict(max_workers={CORES}),
    )
    source = cubed.from_zarr(sys.argv[1], path="a", spec=spec)
    cubed.to_zarr(source.rechunk({chunks}), sys.argv[2], path="a")
"""
    return script(program, source)
