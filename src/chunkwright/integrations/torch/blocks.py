"""Which rows share their chunks, also through PyTorch's Subset and ConcatDataset."""

import sys
from typing import Any, NamedTuple

import numpy as np

from chunkwright.datasets.dataset import Dataset
from chunkwright.datasets.indexing import select_rows
from chunkwright.datasets.order import Grouping, blocks_of
from chunkwright.errors import WrongTypeError
from chunkwright.geometry.types import Values


class Blocks(NamedTuple):
    most_rows: int
    held: int | None
    """How many blocks stay decoded. None if all do."""
    grouping: Grouping | None = None


def blocks_in(dataset: Any) -> Blocks:
    if isinstance(dataset, Dataset):
        return Blocks(*dataset._reading(lambda table: blocks_of(table.arrays, table.length)))
    parts: list[Blocks] = []
    grouping = Grouping.of(_labels(dataset, parts))
    held = min((part.held for part in parts if part.held is not None), default=None)
    return Blocks(max(part.most_rows for part in parts), held, grouping)


def _labels(dataset: Any, parts: list[Blocks]) -> Values:
    """The number of each row's block. Adds the datasets that it meets to `parts`."""
    if isinstance(dataset, Dataset):
        parts.append(blocks_in(dataset))
        return np.arange(len(dataset)) // parts[-1].most_rows
    data = sys.modules.get("torch.utils.data")
    if data and isinstance(dataset, data.Subset):
        labels = _labels(dataset.dataset, parts)
        chosen: Values = labels[select_rows(dataset.indices, len(labels), "the dataset")[0]]
        return chosen
    if data and isinstance(dataset, data.ConcatDataset):
        joined, first = [], 0
        for each in dataset.datasets:
            joined.append(_labels(each, parts) + first)
            first = int(joined[-1].max(initial=first)) + 1
        return np.concatenate(joined)
    raise WrongTypeError(
        f"ChunkSampler needs a chunkwright.Dataset, or a Subset or ConcatDataset of those, not "
        f"{dataset!r:.60}. Give it the one that yours wraps, if both have the same rows."
    )
