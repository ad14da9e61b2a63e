"""Which arrays of a copy have their codec chosen from their values."""

from collections.abc import Mapping
from dataclasses import replace

from chunkwright.advice.codec_choice import Subject, choose_codecs
from chunkwright.advice.survey import select_paths
from chunkwright.copying.request import CopyRequest
from chunkwright.model.compression import Auto, Compression
from chunkwright.model.copying import kept_layout
from chunkwright.model.spec import ArraySpec, Format, Relayout
from chunkwright.model.tree import Tree
from chunkwright.planning.default import default_chunks

_BARE_ZSTD = Compression("zstd", shuffle="none")
"""HDF5 and Zarr store it alike."""


def with_chosen_codecs(
    request: CopyRequest,
    source: Tree,
    format: Format,
    relayouts: Mapping[str, Relayout],
    room_nbytes: float,
) -> Mapping[str, Relayout]:
    """`relayouts`, with a codec for each array that needs one.

    Those are the arrays for which "auto" was asked, and those that cannot keep their codec
    because they enter Zarr.
    """
    enters_zarr = format.startswith("zarr") and not source.format.startswith("zarr")
    if enters_zarr and request.resume:
        from chunkwright.copying.resume import was_begun_in_zstd

        enters_zarr = not was_begun_in_zstd(request.target)
    subjects, layouts, checksums = {}, {}, {}
    entries = list(source.walk(follow_links=request.source_options.follow_links))
    asked = set(select_paths(entries, request.arrays)[0])
    for path in select_paths(entries, None)[0]:
        spec = source.spec(path)
        layout = relayouts.get(path) or kept_layout(spec, format)
        if isinstance(request.compression, Auto) and path in asked:
            auto = request.compression
        elif enters_zarr and layout.compression == "keep" and not _moves_as_stored(spec, layout):
            auto = Auto()
        else:
            continue
        chunks = layout.chunks or default_chunks(
            spec.whole, max(spec.dtype.itemsize, 1), format=format
        )
        subject = Subject.in_tree(source, path, chunks, auto.aim)
        if not format.startswith("zarr"):
            if subject.is_plain and spec.compression is None:
                continue
            layout = replace(layout, chunks=chunks) if spec.nbytes and spec.shape else layout
        subjects[path], layouts[path] = subject, layout
        before = spec.compression if layout.compression == "keep" else layout.compression
        checksums[path] = auto.checksum or (before is not None and before.checksum)
    chosen = {
        path: replace(layouts[path], compression=replace(codec, checksum=checksums[path]))
        for path, codec in choose_codecs(subjects, format, room_nbytes).items()
    }
    return {**relayouts, **chosen}


def _moves_as_stored(spec: ArraySpec, layout: Relayout) -> bool:
    return spec.compression == _BARE_ZSTD and layout.chunks == spec.chunks
