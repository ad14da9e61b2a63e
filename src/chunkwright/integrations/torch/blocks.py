"""What a sampler must know of a dataset, seen through PyTorch's Subset and ConcatDataset."""

import itertools
import math
import sys
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from chunkwright.datasets.dataset import Dataset, field_lengths, part_blocks
from chunkwright.datasets.epoch_order import Grouping, ListedBlocks, Quota
from chunkwright.datasets.indexing import select_rows
from chunkwright.datasets.window_blocks import MOST_DECODES, WindowBlocks
from chunkwright.datasets.windows import CACHE_SHARE, Windows, blocking_of
from chunkwright.errors import OptionError, WrongTypeError
from chunkwright.model.messages import warn
from chunkwright.model.types import Values
from chunkwright.model.units import format_count, format_size

_MIXED_WINDOWS = 2**22
"""To shuffle more windows at a time would take much memory beside the dataset's."""

_FEWEST_MIXED = 16
_REPACK = "Raise memory=, or rewrite the file with chunkwright.pack(dataset, path, shuffle=True)."
_RECHUNK = "Raise memory=, or rewrite the source in smaller chunks with chunkwright.rechunk."


class Blocks(NamedTuple):
    """How the rows of a dataset fall into blocks that share their chunks."""

    most_rows: int
    held: int | None
    """How many blocks stay decoded. None if all do."""
    part_lengths: Sequence[int]
    """The blocks of a part follow one another."""
    grouping: Grouping | None = None
    single_files: bool = False
    """It is made only of Datasets of one file each."""
    remedy: str = _REPACK
    """What to do if few blocks stay decoded."""
    most_mixed: int | None = None
    """How many blocks to mix at most, unless the user says."""

    def labels(self) -> Values:
        """The number of each row's block."""
        slots = np.arange(sum(self.part_lengths))
        if self.grouping is None:
            return slots // self.most_rows
        labels, sizes = np.empty_like(slots), np.diff(self.grouping.bounds)
        labels[self.grouping.rows_at(slots)] = np.arange(len(sizes)).repeat(sizes)
        return labels


def blocks_in(dataset: Any) -> Blocks:
    if isinstance(dataset, Windows):
        return _window_blocks(dataset)
    if isinstance(dataset, Dataset):
        parts = [Blocks(most, held, [length]) for length, most, held in part_blocks(dataset)]
        return parts[0]._replace(single_files=True) if len(parts) == 1 else _joined(parts)
    if _is(dataset, "ConcatDataset"):
        return _joined([blocks_in(each) for each in dataset.datasets])
    if _is(dataset, "Subset"):
        whole, rows = blocks_in(dataset.dataset), _rows_of(dataset)
        owners = np.cumsum(whole.part_lengths).searchsorted(rows, "right")
        lengths = np.bincount(owners, minlength=len(whole.part_lengths)).tolist()
        return whole._replace(part_lengths=lengths, grouping=ListedBlocks.of(whole.labels()[rows]))
    raise WrongTypeError(
        "ChunkSampler needs a chunkwright.Dataset or Windows, or a Subset or ConcatDataset of "
        f"those, not {dataset!r:.60}. Give it the one that yours wraps, if both have the same rows."
    )


def lengths_in(dataset: Any, bucket_by: Any) -> Values:
    """Each row's length: that of its field in a column, or as given."""
    if not isinstance(bucket_by, str):
        lengths = np.asarray(bucket_by)
        if lengths.shape != (len(dataset),) or lengths.dtype.kind not in "iuf":
            raise OptionError(
                f"bucket_by={bucket_by!r:.60} is not understood. Give the name of a column, or "
                f"a length for each of the {len(dataset):,} rows."
            )
        return np.unique(lengths, return_inverse=True)[1]  # Only their order matters.
    if isinstance(dataset, Windows):
        raise OptionError("windows all have one shape, so there is nothing for bucket_by to sort")
    if _is(dataset, "ConcatDataset"):
        return np.concatenate([lengths_in(each, bucket_by) for each in dataset.datasets])
    if _is(dataset, "Subset"):
        chosen: Values = lengths_in(dataset.dataset, bucket_by)[_rows_of(dataset)]
        return chosen
    return field_lengths(dataset, bucket_by)


def quotas_in(blocks: Blocks, weights: Any) -> tuple[Quota, ...]:
    """Share out the rows of an epoch among the parts."""
    lengths, given = blocks.part_lengths, np.asarray(weights)
    if given.shape != (len(lengths),) or given.dtype.kind not in "iuf":
        parts = format_count(len(lengths), "part")
        raise OptionError(
            f"weights={weights!r:.60} does not fit a dataset of {parts}. Give a number for each "
            "file of a Dataset, or for each dataset of a ConcatDataset."
        )
    if not (np.isfinite(given).all() and (given >= 0).all() and given.any()):
        raise OptionError(f"weights={weights!r:.60} makes no sense. Give 0 or more, and not all 0.")
    if not (total := sum(lengths)):
        return ()
    for number, (length, weight) in enumerate(zip(lengths, given, strict=True)):
        if weight and not length:
            raise OptionError(f"part {number} of the dataset has no rows. Give it a weight of 0.")
    sums = [Fraction(0), *itertools.accumulate(map(Fraction, given.tolist()))]
    counts = np.diff([round(total * each / sums[-1]) for each in sums]).tolist()
    slots = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return tuple(Quota(range(*each), count) for each, count in zip(slots, counts, strict=True))


def _joined(parts: Sequence[Blocks]) -> Blocks:
    labels, first = [], 0
    for part in parts:
        labels.append(part.labels() + first)
        first = int(labels[-1].max(initial=first)) + 1
    tightest = min(parts, key=lambda part: math.inf if part.held is None else part.held)
    return Blocks(
        max(part.most_rows for part in parts),
        tightest.held,
        [len(each) for each in labels],
        ListedBlocks.of(np.concatenate(labels)),
        all(part.single_files for part in parts),
        tightest.remedy,
        min((part.most_mixed for part in parts if part.most_mixed), default=None),
    )


def _window_blocks(windows: Windows) -> Blocks:
    if (found := blocking_of(windows)) is None:
        return Blocks(1, None, [len(windows)])
    best, ideal, capacity = found
    grouping = WindowBlocks(best.cuts)
    # With blocks of one row, the order would take it that nothing is decoded.
    most_rows = max(int(np.diff(grouping.bounds).max()), 2)
    held = capacity // best.block_nbytes
    if best.decodes > MOST_DECODES or not held:
        needed = format_size(math.ceil(ideal.block_nbytes / CACHE_SHARE))
        warn(
            "the windows that share their chunks do not fit in memory together, so an epoch "
            f"decodes each chunk more than {MOST_DECODES} times. They need over {needed}. "
            f"{_RECHUNK}"
        )
    return Blocks(
        most_rows,
        None if best.used_nbytes <= capacity else held,
        [len(windows)],
        grouping,
        remedy=_RECHUNK,
        most_mixed=max(_MIXED_WINDOWS // most_rows, _FEWEST_MIXED),
    )


def _is(dataset: Any, kind: str) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(dataset, getattr(data, kind))


def _rows_of(subset: Any) -> Values:
    return select_rows(subset.indices, len(subset.dataset), "the dataset")[0]
