"""Small HDF5 files, each with one family of features that a copy could lose."""

import ctypes
import itertools
import os

import h5py
import hdf5plugin
import numpy as np
from h5py import h5a, h5d, h5g, h5o, h5p, h5s, h5t, h5z

LIBRARY = ctypes.PyDLL(h5p.__file__)
"""For what h5py cannot make."""

FEATURES = {}


def feature(**file_options):
    def register(fill):
        def make(path):
            with h5py.File(path, "w", **file_options) as file:
                fill(file)
            return path

        make.fill = fill
        FEATURES[fill.__name__] = make
        return make

    return register


def hid(node):
    return ctypes.c_int64(node.id)


def field(shape=(10, 12), dtype="f4"):
    return (np.random.default_rng(0).random(shape) * 100).astype(dtype)


def add_raw(group, name, type_id, values, dcpl=None):
    """An array and an attribute that hold exactly the bytes of `values`, whose last axis is one."""
    cells = np.ascontiguousarray(values).view(f"V{type_id.get_size()}")[..., 0].copy()
    space = h5s.create_simple(cells.shape)
    h5d.create(group.id, name, type_id, space, dcpl).write(h5s.ALL, h5s.ALL, cells, type_id)
    h5a.create(group.id, name, type_id, space).write(cells, type_id)


def _noise(nbytes):
    return np.random.default_rng(1).integers(0, 256, (10, 12, nbytes), np.uint8)


def _narrow(base, precision, offset):
    narrow = base.copy()
    narrow.set_precision(precision)
    narrow.set_offset(offset)
    return narrow


@feature()
def odd_types(file):
    spaced, opaque = h5t.C_S1.copy(), h5t.create(h5t.OPAQUE, 5)
    spaced.set_size(6)
    spaced.set_strpad(h5t.STR_SPACEPAD)
    spaced.set_cset(h5t.CSET_UTF8)
    terminated = h5t.C_S1.copy()
    terminated.set_size(4)
    opaque.set_tag(b"five bytes")
    three_bytes = _narrow(h5t.STD_I32LE, 24, 0)
    three_bytes.set_size(3)
    gaps = np.dtype(
        {"names": ["b", "a"], "formats": [">i2", "<f4"], "offsets": [9, 1], "itemsize": 13}
    )
    dtypes = [">f8", "<f2", ">u2", "c8", "g", gaps, [("in", gaps), ("grid", ">i4", (2, 3))]]
    types = [spaced, terminated, opaque, three_bytes, h5t.STD_B16BE, _narrow(h5t.STD_I32BE, 19, 5)]
    types += [h5t.py_create(np.dtype(each)) for each in dtypes]
    types.append(h5t.array_create(h5t.IEEE_F32BE, (2, 2)))
    types.append(h5t.py_create(h5py.enum_dtype({"on": 7, "off": -1}, ">i2"), logical=True))
    for number, type_id in enumerate(types):
        add_raw(file, b"t%d" % number, type_id, _noise(type_id.get_size()))


@feature()
def variable_lengths(file):
    words = np.array([[f"wörd {i} {'x' * j}" for j in range(12)] for i in range(10)], object)
    file.create_dataset("words", data=words, dtype=h5py.string_dtype(), compression="gzip")
    file.create_dataset("ascii", data=[b"\xff", b""], dtype=h5py.string_dtype("ascii"))
    sparse = file.create_dataset("sparse", (10, 12), h5py.string_dtype(), chunks=(2, 2))
    sparse[3, 4] = "here"
    ragged = file.create_dataset("ragged", (10,), h5py.vlen_dtype("i4"))
    for index in range(9):
        ragged[index] = np.arange(index)
    record = np.dtype([("id", "u1"), ("name", h5py.string_dtype()), ("row", h5py.vlen_dtype("f8"))])
    records = np.array([(i, f"n{i}", np.arange(i + 1.0)) for i in range(10)], record)
    file["records"] = file.attrs["records"] = records
    file["scalar"] = "one string"


@feature()
def empties(file):
    file["scalar"] = file.attrs["scalar"] = np.float32(-0.0)
    file["null"] = file.attrs["null"] = h5py.Empty("i2")
    file["none"] = file.attrs["none"] = np.zeros((0, 3))
    file.create_dataset("grows", (0, 12), "i4", maxshape=(None, 12))
    file.create_dataset("unwritten", (10, 12), "f4", fillvalue=np.nan)
    file.create_dataset("bounded", data=field(), maxshape=(20, None))
    dcpl = h5p.create(h5p.DATASET_CREATE)
    dcpl.set_chunk((50, 50))
    space = h5s.create_simple((0, 0), (10, 12))
    h5d.create(file.id, b"long chunks", h5t.IEEE_F32LE, space, dcpl).set_extent((10, 12))
    file["long chunks"][...] = field()


@feature()
def fills_and_layouts(file):
    for name, allocation in {b"early": h5d.ALLOC_TIME_EARLY, b"late": h5d.ALLOC_TIME_LATE}.items():
        dcpl = h5p.create(h5p.DATASET_CREATE)
        dcpl.set_chunk((4, 4))
        dcpl.set_alloc_time(allocation)
        add_raw(file, name, h5t.IEEE_F32LE, field()[..., None], dcpl)
    dcpl = h5p.create(h5p.DATASET_CREATE)
    dcpl.set_layout(h5d.COMPACT)
    add_raw(file, b"compact", h5t.IEEE_F32LE, field()[..., None], dcpl)
    for time in ("never", "alloc", "ifset"):
        array = file.create_dataset(
            time, (10, 12), ">i4", chunks=(4, 4), fillvalue=-9, fill_time=time
        )
        array[:4, 4:8] = 1
    file["large"] = field((300, 200))


@feature(libver=("v108", "latest"))
def attributes(file):
    file.attrs["huge"] = np.arange(50_000)
    file.attrs["naïve"] = "ünïcode"
    for number in range(30):
        file.attrs[f"a{29 - number}"] = np.int8(number)
    h5a.create(file.id, b"latin \xe9", h5t.STD_U8LE, h5s.create(h5s.SCALAR))
    file.attrs.create("raw", b"\xff\xfe", dtype=h5py.string_dtype("ascii"))
    h5g.create(file.id, b"caf\xe9")
    file["größe"] = field()


@feature()
def huge_attribute_in_an_old_file(file):
    file["plain"] = field()
    file.create_group("new", track_order=True).attrs["huge"] = np.arange(50_000)


@feature(track_order=True)
def creation_order(file):
    for holder in (file, file.create_group("m", track_order=True), file.create_group("k")):
        for name in "zyxwvutsrqponcba":
            holder[name] = holder.attrs[name] = np.arange(3)
        del holder["x"], holder.attrs["y"]
        holder["soft"] = h5py.SoftLink("z")
    array = file.create_dataset("d", data=field(), track_order=True)
    array.attrs.update({"z": 1, "me": array.ref, "a": 2})


@feature()
def attributes_that_only_look_like_dimensions(file):
    names = "DIMENSION_LIST", "DIMENSION_LABELS", "CLASS"
    values = 3, [1, 2], ["a", "b"], h5py.Empty("f4"), np.bytes_("DIMENSION_SCALF")
    for index, (name, value) in enumerate(itertools.product(names, values)):
        file.create_dataset(f"a{index}", data=np.arange(9)).attrs[name] = value
    file["plain"] = field()


@feature()
def large_items_and_unwritten_text(file):
    file["header"] = np.bytes_(b"<xml/>" * 20_000)
    file.create_dataset("text", (9, 4), h5py.string_dtype(), fillvalue="none")


@feature(userblock_size=512)
def matlab_cells(file):
    file.create_group("padding").attrs["so that addresses differ"] = np.arange(500)
    empty = file.create_dataset("#refs#/a", data=[0, 0])
    address = np.array(h5o.get_info(empty.id).addr, "u8")
    dcpl = h5p.create(h5p.DATASET_CREATE)
    LIBRARY.H5Pset_fill_value(hid(dcpl), hid(h5t.STD_REF_OBJ), ctypes.c_void_p(address.ctypes.data))
    h5d.create(file.id, b"cells", h5t.STD_REF_OBJ, h5s.create_simple((4, 3)), dcpl)
    file["cells"][1, 1] = file.ref


@feature(libver="latest")
def small_and_growing_on_a_later_axis(file):
    for index, limits in enumerate([(4, None, 6), (4, 6, None), (9, None, 9)]):
        for compression in None, "gzip":
            file.create_dataset(
                f"a{index}{compression}",
                data=field((4, 6, 6)),
                chunks=(2, 2, 2),
                maxshape=limits,
                compression=compression,
            )


@feature()
def links(file):
    file["b/c/array"] = field()
    file["a"], file["b/c/up"], file["b/root"] = file["b/c/array"], file["b"], file
    file["soft"], file["b/near"] = h5py.SoftLink("/b/c"), h5py.SoftLink("c/array")
    file["dangling"], file["loop"] = h5py.SoftLink("/nothing"), h5py.SoftLink("/loop")
    file["itself"] = h5py.ExternalLink(os.path.basename(file.filename), "/b")
    file["gone"] = h5py.ExternalLink("gone.h5", "/x")


@feature()
def references(file):
    array, group = file.create_dataset("z/array", data=field(), chunks=(5, 5)), file["z"]
    file["z/type"] = np.dtype("i2")
    targets = [array.ref, group.ref, file.ref, file["z/type"].ref, h5py.Reference()]
    file["objects"] = file.attrs["objects"] = np.array(targets, h5py.ref_dtype)
    regions = [array.regionref[1:7:2, 3:], array.regionref[field() > 90], h5py.RegionReference()]
    file["regions"] = file.attrs["regions"] = np.array(regions, h5py.regionref_dtype)
    record = np.dtype([("n", "u1"), ("at", h5py.ref_dtype), ("part", h5py.regionref_dtype)])
    file["records"] = group.attrs["records"] = np.array([(1, group.ref, regions[0])] * 7, record)
    sparse = file.create_dataset("sparse", (10, 12), h5py.ref_dtype, chunks=(2, 2))
    sparse[5, 5] = sparse.ref
    pairs = h5t.array_create(h5t.STD_REF_OBJ, (2,))
    addresses = [[h5o.get_info(node.id).addr for node in (array, group)]] * 3
    h5d.create(file.id, b"pairs", pairs, h5s.create_simple((3,)))
    values = np.array(addresses, np.uint64)
    whole = [ctypes.c_int64(0)] * 3
    stored = file["pairs"].id
    assert (
        LIBRARY.H5Dwrite(hid(stored), hid(pairs), *whole, ctypes.c_void_p(values.ctypes.data)) == 0
    )


@feature()
def dimension_scales(file):
    array = file.create_dataset("a/array", data=field())
    for axis, name in enumerate(("y", "x")):
        scale = file.create_dataset(name, data=np.arange(array.shape[axis]))
        scale.make_scale(name)
        array.dims[axis].attach_scale(scale)
        array.dims[axis].label = name


@feature()
def committed_types(file):
    file["z/point"] = np.dtype([("x", "f4"), ("y", ">i2")])
    file["twin"] = file["z/point"].dtype
    file["unnamed"] = np.dtype(">u4")
    file["z/point"].attrs.create("self", np.zeros(2, file["twin"].dtype), dtype=file["twin"])
    file["again"] = file["z/point"]
    for name, type_name in {"a": "z/point", "b": "twin", "c": "unnamed", "d": "unnamed"}.items():
        file.create_dataset(
            name, data=np.ones((10, 12), file[type_name].dtype), dtype=file[type_name]
        )
    file.attrs.create("typed", 3, dtype=file["unnamed"])
    del file["unnamed"]


@feature()
def exact_filters(file):
    hdf5plugin.register(force=True)  # Importing netCDF4 offers plugins for its own libhdf5.
    options = {
        "szip": {"compression": "szip", "compression_opts": ("nn", 16)},
        "offset": {"scaleoffset": 0},
        "lzf": {"compression": "lzf", "shuffle": True, "fletcher32": True},
        "bzip2": hdf5plugin.BZip2(),
        "blosc2": hdf5plugin.Blosc2(),
        "blosc": hdf5plugin.Blosc("zstd", 3),
        "bitshuffle": hdf5plugin.Bitshuffle(cname="zstd", clevel=5),
    }
    for name, settings in options.items():
        file.create_dataset(name, data=field((10, 12), "i4"), chunks=(5, 6), **settings)
        file.create_dataset(
            f"large {name}", data=field((200, 120), "i4"), chunks=(50, 60), **settings
        )
    dcpl = h5p.create(h5p.DATASET_CREATE)
    dcpl.set_chunk((5, 6))
    dcpl.set_filter(h5z.FILTER_NBIT)
    space, narrow = h5s.create_simple((10, 12)), _narrow(h5t.STD_I32LE, 17, 3)
    h5py.Dataset(h5d.create(file.id, b"nbit", narrow, space, dcpl))[...] = field(dtype="i4")


@feature(libver=("v110", "v110"))
def growing_on_the_second_axis(file):
    file.create_dataset("full", data=field((200, 120)), chunks=(7, 9), maxshape=(200, None))
    sparse = file.create_dataset(
        "sparse", (10, 12), h5py.string_dtype(), chunks=(2, 2), maxshape=(10, None)
    )
    sparse[8, 1], sparse[0, 11] = "a", "b"


@feature(
    userblock_size=1024,
    fs_strategy="page",
    fs_persist=True,
    fs_page_size=1024,
    libver=("v110", "v110"),
)
def pages_behind_a_user_block(file):
    file.create_dataset("array", data=field((200, 120)), chunks=(50, 60), compression="gzip")
    file.attrs["array"] = file["array"].ref


@feature()
def virtual_self_references(file):
    file["100%"], file["b"] = field(), field() + 1
    layout = h5py.VirtualLayout((3, 10, 12), "f4")
    layout[0] = h5py.VirtualSource(".", "100%%", (10, 12))
    layout[1, :5] = h5py.VirtualSource(file.filename, "b", (10, 12))[::2]
    file.create_virtual_dataset("virtual", layout, fillvalue=-1).attrs["units"] = "K"
