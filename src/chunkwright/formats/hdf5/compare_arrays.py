"""Two HDF5 arrays: their shapes, types and fills, and how to get at their values."""

from collections.abc import Iterator

from h5py import h5p, h5t

from chunkwright.formats.findings import Difference, Equal, Finding, Note, Pair, both, contrast
from chunkwright.formats.hdf5 import cells
from chunkwright.formats.hdf5.compare_cells import same_meanings, show, show_type, significant_bits
from chunkwright.formats.hdf5.compare_side import Held
from chunkwright.formats.hdf5.reading import bytes_store, stored_boxes
from chunkwright.geometry.grid import Box


def type_contrast(first: h5t.TypeID, second: h5t.TypeID) -> str:
    """Nothing if two types are the same."""
    if first.equal(second) and _text_forms(first) == _text_forms(second):
        return ""
    shown = show_type(first), show_type(second)
    return (
        both(*shown) if shown[0] != shown[1] else f"{shown[0]} in both files, but stored otherwise"
    )


def _text_forms(type_id: h5t.TypeID) -> list[tuple[int, int]]:
    """HDF5's own comparison passes over the character set of strings of variable length."""
    if isinstance(type_id, h5t.TypeCompoundID):
        members = sorted(range(type_id.get_nmembers()), key=type_id.get_member_name)
        return [form for index in members for form in _text_forms(type_id.get_member_type(index))]
    if isinstance(type_id, h5t.TypeArrayID | h5t.TypeVlenID):
        return _text_forms(type_id.get_super())
    return [(type_id.get_cset(), type_id.get_strpad())] if cells.is_text(type_id) else []


def compare_arrays(a: Held, b: Held) -> Iterator[Finding]:
    path, shapes = a.path, (a.space.shape, b.space.shape)
    if shapes[0] != shapes[1]:
        yield contrast(path, "shape", "its shape", *("null" if s is None else s for s in shapes))
    elif a.limits != b.limits:
        yield contrast(path, "shape", "its largest shape", a.limits, b.limits)
    if types := type_contrast(a.type, b.type):
        yield Difference(path, "type", f"its type is {types}")
        return
    if (names := (_type_name(a), _type_name(b)))[0] != names[1]:
        yield contrast(path, "type", "its type", *names)
    yield from _fills(a, b)
    if shapes[0] == shapes[1]:
        yield from compare_values(a, b)


def _type_name(array: Held) -> str:
    if not array.type.committed():
        return "its own"
    path = array.side.paths.get(array.side.identify(array.type))
    return f"the named type {path!r}" if path else "shared"


def _fills(a: Held, b: Held) -> Iterator[Difference]:
    names = a.side.namer(a.id), b.side.namer(b.id)
    with cells.fill_cells(a.dcpl, a.type) as x, cells.fill_cells(b.dcpl, b.type) as y:
        if not same_meanings(a.type, x, y, names):
            shown = show(a.type, x, names[0]), show(b.type, y, names[1])
            yield contrast(a.path, "fill", "its fill value", *shown)


def are_digestible(a: Held, b: Held) -> bool:
    """Whether both hold values of any length, and equal ones have equal digests."""
    alike = a.type.equal(b.type) or (cells.is_text(a.type) and cells.is_text(b.type))
    return alike and not cells.is_plain(a.type) and not (a.obstacle() or b.obstacle())


def compare_values(a: Held, b: Held) -> Iterator[Finding]:
    """Of two arrays of one stored type and shape."""
    if not a.space.get_simple_extent_npoints():
        return
    if a.is_small() and b.is_small():
        box, names = Box.whole(a.space.shape), (a.side.namer(a.id), b.side.namer(b.id))
        with (
            cells.array_cells(a.id, a.type, box, a.side.label(a.path)) as x,
            cells.array_cells(b.id, b.type, box, b.side.label(b.path)) as y,
        ):
            if same_meanings(a.type, x, y, names):
                yield Equal(x.nbytes)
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
        mask = significant_bits(a.type) if cells.is_plain(a.type) else None
        yield Pair(
            path, a.readable(), b.readable(), None if mask is None or (mask == 0xFF).all() else mask
        )


def _stored_alike(a: Held, b: Held) -> bool:
    def storage(dcpl: h5p.PropDCID) -> object:
        filters = [dcpl.get_filter(index)[::2] for index in range(dcpl.get_nfilters())]
        return filters and (dcpl.get_chunk(), filters)

    return bool(a.dcpl.get_nfilters()) and storage(a.dcpl) == storage(b.dcpl)


def _stored_chunks(a: Held, b: Held) -> Iterator[Difference]:
    ours, theirs = (
        {box.start for box in stored_boxes(bytes_store(each.id, each.side.file, each.path))}
        for each in (a, b)
    )
    for at in sorted(ours | theirs):
        in_both = at in ours and at in theirs
        if not in_both or a.id.read_direct_chunk(at) != b.id.read_direct_chunk(at):
            yield Difference(a.path, "values", f"the stored chunk at {list(at)} differs", at)
            return
