"""Two HDF5 objects as they are stored: all that a copy must keep, and nothing of its layout."""

from collections.abc import Callable, Collection, Iterator

from h5py import h5a, h5t

from chunkwright.formats.findings import Difference, Finding, contrast, only_in
from chunkwright.formats.hdf5 import capi, cells
from chunkwright.formats.hdf5.compare_arrays import compare_arrays, type_contrast
from chunkwright.formats.hdf5.compare_cells import same_meanings, show
from chunkwright.formats.hdf5.compare_side import Hdf5Side
from chunkwright.formats.hdf5.objects import attribute_names, text

_ORDINARY = h5t.TypeIntegerID | h5t.TypeFloatID | h5t.TypeStringID


def compare_objects(path: str, a: Hdf5Side, b: Hdf5Side) -> Iterator[Finding]:
    kind = a.kind(path)
    if kind == "array":
        yield from compare_arrays(a.array(path), b.array(path))
    elif kind == "type" and (types := type_contrast(a.open(path), b.open(path))):
        yield Difference(path, "type", f"it is {types}")
    yield from compare_attributes(path, a, b)


def compare_attributes(
    path: str,
    a: Hdf5Side,
    b: Hdf5Side,
    hidden: Collection[str] = (),
    means_the_same: Callable[[str], bool] = lambda name: False,
) -> Iterator[Difference]:
    """`means_the_same` is asked about numbers and text that are not stored in the same form."""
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
        elif words := type_contrast(*types):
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
