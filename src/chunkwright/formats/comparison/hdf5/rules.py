"""The rules for two files of the HDF5 family, which can be compared as they are stored."""

from collections.abc import Callable, Collection, Iterator
from functools import cache

from h5py import h5a, h5p, h5t

from chunkwright.formats.comparison.bits import unequal
from chunkwright.formats.comparison.comparand import Comparand
from chunkwright.formats.comparison.hdf5.cells import (
    same_meanings,
    show,
    show_type,
    significant_bits,
)
from chunkwright.formats.comparison.hdf5.comparand import Hdf5Comparand, OpenDataset
from chunkwright.formats.comparison.rules import Rules
from chunkwright.formats.hdf5.backing import maxshape
from chunkwright.formats.hdf5.libhdf5 import capi, cells
from chunkwright.formats.hdf5.libhdf5.failures import translated
from chunkwright.formats.hdf5.libhdf5.objects import attribute_names, text
from chunkwright.formats.hdf5.scanning import bytes_backing, stored_boxes, user_block
from chunkwright.formats.hdf5.tree import Hdf5Tree
from chunkwright.formats.netcdf.catalog import COORDINATES, DIMENSION_NUMBER, SCALES
from chunkwright.formats.netcdf.data_model import RESERVED_ATTRS
from chunkwright.formats.netcdf.probing import is_netcdf
from chunkwright.formats.netcdf.tree import NetcdfTree
from chunkwright.model.findings import (
    Difference,
    EqualValues,
    Finding,
    Note,
    ValuesToCompare,
    both,
    contrast,
    only_in,
)
from chunkwright.model.grid import Box

_ADAPTED = [name.decode() for name in (DIMENSION_NUMBER, COORDINATES, SCALES)]
"""A copy changes these attributes in what it takes in from another file."""

_ORDINARY = h5t.TypeIntegerID | h5t.TypeFloatID | h5t.TypeStringID


class Hdf5Rules(Rules):
    """Compares objects as they are stored, but for the bookkeeping of netCDF's writers."""

    a: Hdf5Comparand
    b: Hdf5Comparand

    def __init__(self, a: Comparand, b: Comparand) -> None:
        assert isinstance(a, Hdf5Comparand) and isinstance(b, Hdf5Comparand)
        for ours, theirs in (a, b), (b, a):
            # An old file may be known as netCDF by its suffix alone, which its copy need not have.
            unlike = (ours.tree.format, theirs.tree.format) == ("hdf5", "netcdf4")
            if (
                unlike
                and not is_netcdf(theirs.file, named=False)
                and is_netcdf(ours.file, named=True)
            ):
                ours.tree = NetcdfTree(Hdf5Tree(ours.file))
        super().__init__(a, b)

    def as_stored(self, path: str) -> bool:
        """Whether all that is stored counts: in plain HDF5, and behind links to other files."""
        if self.converted:
            return False
        return not (self.both_netcdf and self.a.is_home(path) and self.b.is_home(path))

    def objects(self, path: str, b_path: str) -> Iterator[Finding]:
        a, b = self.a, self.b
        with translated("compare", f"{a.label(path)} with {b.tree.location!r}"):
            kind = a.kind(path)
            if not self.as_stored(path):
                if kind == "type" and not self.converted:
                    yield from self.types(path, a.open(path).dtype, b.open(path).dtype)
                yield from super().objects(path, b_path)
                return
            if kind == "array":
                yield from _compare_arrays(OpenDataset(a, path), OpenDataset(b, path))
            elif kind == "type" and (types := _type_contrast(a.open(path), b.open(path))):
                yield Difference(path, "type", f"it is {types}")
            hidden = [*self.ignored(path), *(_ADAPTED if self.both_netcdf else ())]
            yield from _compare_attributes(path, a, b, hidden)

    def attributes(self, path: str, b_path: str) -> Iterator[Finding]:
        if self.converted:
            return super().attributes(path, b_path)
        differing = cache(lambda: {name for name, _ in self.differing_attributes(path, b_path)})
        hidden = {*RESERVED_ATTRS, *self.ignored(path)}
        return _compare_attributes(
            path, self.a, self.b, hidden, lambda name: name not in differing()
        )

    def values(self, path: str, b_path: str) -> Iterator[Finding]:
        x, y = OpenDataset(self.a, path), OpenDataset(self.b, b_path)
        alike = x.space.shape == y.space.shape
        whole = alike and x.space.shape == self.a.tree.spec(path).shape
        if alike and not self.converted and not _type_contrast(x.type, y.type):
            # Past its own end, a variable of netCDF reads as its fill.
            fills = (side.tree.backing(path).layout.fill for side in (self.a, self.b))
            if whole or x.space.shape is None or not unequal(*fills):
                return _compare_values(x, y)
        elif whole and _are_digestible(x, y):
            return iter([ValuesToCompare(path, x.readable(), y.readable())])
        return super().values(path, b_path)

    def files(self) -> Iterator[Difference]:
        if not self.converted and user_block(self.a.file) != user_block(self.b.file):
            yield Difference("/", "structure", "the user blocks before the HDF5 data differ")


def _type_contrast(first: h5t.TypeID, second: h5t.TypeID) -> str:
    """Say how two types differ, or nothing if they are the same."""
    if first.equal(second) and _text_forms(first) == _text_forms(second):
        return ""
    shown = show_type(first), show_type(second)
    return (
        both(*shown) if shown[0] != shown[1] else f"{shown[0]} in both files, but stored otherwise"
    )


def _text_forms(type_id: h5t.TypeID) -> list[tuple[int, int]]:
    """The character set and padding of each string in a type, which HDF5's `equal` ignores."""
    if isinstance(type_id, h5t.TypeCompoundID):
        members = sorted(range(type_id.get_nmembers()), key=type_id.get_member_name)
        return [form for index in members for form in _text_forms(type_id.get_member_type(index))]
    if isinstance(type_id, h5t.TypeArrayID | h5t.TypeVlenID):
        return _text_forms(type_id.get_super())
    return [(type_id.get_cset(), type_id.get_strpad())] if cells.is_text(type_id) else []


def _compare_arrays(a: OpenDataset, b: OpenDataset) -> Iterator[Finding]:
    path, shapes = a.path, (a.space.shape, b.space.shape)
    if shapes[0] != shapes[1]:
        yield contrast(path, "shape", "its shape", *("null" if s is None else s for s in shapes))
    elif maxshape(a.space) != maxshape(b.space):
        yield contrast(path, "shape", "its largest shape", maxshape(a.space), maxshape(b.space))
    if types := _type_contrast(a.type, b.type):
        yield Difference(path, "type", f"its type is {types}")
        return
    if (names := (_type_name(a), _type_name(b)))[0] != names[1]:
        yield contrast(path, "type", "its type", *names)
    with cells.fill_cells(a.dcpl, a.type) as x, cells.fill_cells(b.dcpl, b.type) as y:
        if not same_meanings(a.type, x, y, (a.namer, b.namer)):
            shown = show(a.type, x, a.namer), show(b.type, y, b.namer)
            yield contrast(path, "fill", "its fill value", *shown)
    if shapes[0] == shapes[1]:
        yield from _compare_values(a, b)


def _type_name(array: OpenDataset) -> str:
    if not array.type.committed():
        return "its own"
    path = array.side.paths.get(array.side.identify(array.type))
    return f"the named type {path!r}" if path else "shared"


def _are_digestible(a: OpenDataset, b: OpenDataset) -> bool:
    """Whether both hold values of any length, and equal ones have equal digests."""
    alike = a.type.equal(b.type) or (cells.is_text(a.type) and cells.is_text(b.type))
    return alike and not cells.is_fixed_size(a.type) and not (a.obstacle() or b.obstacle())


def _compare_values(a: OpenDataset, b: OpenDataset) -> Iterator[Finding]:
    """Compare two arrays of one stored type and shape, or yield them for the engine to compare."""
    if not a.space.get_simple_extent_npoints():
        return
    if a.is_small() and b.is_small():
        box, names = Box.whole(a.space.shape), (a.namer, b.namer)
        with (
            cells.array_cells(a.id, a.type, box, a.side.label(a.path)) as x,
            cells.array_cells(b.id, b.type, box, b.side.label(b.path)) as y,
        ):
            if same_meanings(a.type, x, y, names):
                yield EqualValues(x.nbytes)
                return
    path, sources = a.path, a.sources()
    obstacle = a.obstacle()
    if sources and sources == b.sources():
        if obstacle:
            yield Note(path, f"has the same sources in both files, but {obstacle}")
    elif obstacle and _stored_alike(a, b):
        yield from _stored_chunks(a, b)
        yield Note(path, f"was compared as stored bytes, since {obstacle}")
    elif obstacle or (obstacle := b.obstacle()):
        which = "first" if a.obstacle() else "second"
        yield Difference(path, "values", f"cannot be compared: in the {which} file {obstacle}")
    else:
        mask = significant_bits(a.type) if cells.is_fixed_size(a.type) else None
        yield ValuesToCompare(
            path, a.readable(), b.readable(), None if mask is None or (mask == 0xFF).all() else mask
        )


def _stored_alike(a: OpenDataset, b: OpenDataset) -> bool:
    def storage(dcpl: h5p.PropDCID) -> object:
        filters = [dcpl.get_filter(index)[::2] for index in range(dcpl.get_nfilters())]
        return filters and (dcpl.get_chunk(), filters)

    return bool(a.dcpl.get_nfilters()) and storage(a.dcpl) == storage(b.dcpl)


def _stored_chunks(a: OpenDataset, b: OpenDataset) -> Iterator[Difference]:
    ours, theirs = (
        {box.start for box in stored_boxes(bytes_backing(each.id, each.side.file, each.path))}
        for each in (a, b)
    )
    for at in sorted(ours | theirs):
        in_both = at in ours and at in theirs
        if not in_both or a.id.read_direct_chunk(at) != b.id.read_direct_chunk(at):
            yield Difference(a.path, "values", f"the stored chunk at {list(at)} differs", at)
            return


def _compare_attributes(
    path: str,
    a: Hdf5Comparand,
    b: Hdf5Comparand,
    hidden: Collection[str],
    means_the_same: Callable[[str], bool] = lambda name: False,
) -> Iterator[Difference]:
    """Compare two objects' attributes and comments, as they are stored.

    `means_the_same` is asked about numbers and text that are not stored in the same form.
    """
    nodes = x, y = a.open(path), b.open(path)
    names = ours, theirs = [dict(attribute_names(node, node.get_create_plist())) for node in nodes]
    for name in (name for name in ours | theirs if text(name) not in hidden):
        subject = f"attribute {text(name)!r}"
        found = [
            h5a.open(node, name) for node, own in zip(nodes, names, strict=True) if name in own
        ]
        old, new, types = found[0], found[-1], [each.get_type() for each in found]
        if len(found) == 1:
            form = only_in(path, "attribute", subject, first=name in ours)
        elif words := _type_contrast(*types):
            form = Difference(path, "attribute", f"the type of {subject} is {words}")
        elif old.shape != new.shape:
            form = contrast(path, "attribute", f"the shape of {subject}", old.shape, new.shape)
        else:
            type_id, namers = types[0], (a.namer(x), b.namer(y))
            with (
                cells.attribute_cells(old, type_id) as these,
                cells.attribute_cells(new, type_id) as those,
            ):
                if not same_meanings(type_id, these, those, namers):
                    shown = show(type_id, these, namers[0]), show(type_id, those, namers[1])
                    yield contrast(path, "attribute", subject, *shown)
            continue
        if not (all(isinstance(each, _ORDINARY) for each in types) and means_the_same(text(name))):
            yield form
    if (comments := (capi.comment(x), capi.comment(y)))[0] != comments[1]:
        yield contrast(path, "attribute", "its comment", *map(repr, map(text, comments)))
