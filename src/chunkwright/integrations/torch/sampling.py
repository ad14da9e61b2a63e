"""A sampler that shuffles through a window of chunks."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from chunkwright.datasets.dataset import Dataset, row_blocks
from chunkwright.datasets.epoch_order import EpochOrder, Grouping
from chunkwright.datasets.indexing import select_rows
from chunkwright.errors import OptionError, WrongTypeError
from chunkwright.model.messages import warn
from chunkwright.model.types import Values
from chunkwright.model.units import whole_number

_DEFAULT_WINDOW = 1024
_FEWEST_HELD = 4
"""With fewer chunks of rows than this in memory, the order is hardly a shuffle."""


class _Blocks(NamedTuple):
    """How the rows of a dataset fall into blocks that share their chunks."""

    most_rows: int
    held: int | None
    """How many blocks stay decoded. None if all do."""
    grouping: Grouping | None = None


def _blocks_in(dataset: Any) -> _Blocks:
    if isinstance(dataset, Dataset):
        return _Blocks(*row_blocks(dataset))
    parts: list[_Blocks] = []
    grouping = Grouping.of(_labels(dataset, parts))
    held = min((part.held for part in parts if part.held is not None), default=None)
    return _Blocks(max(part.most_rows for part in parts), held, grouping)


def _labels(dataset: Any, parts: list[_Blocks]) -> Values:
    """The number of each row's block. Adds the datasets that it meets to `parts`."""
    if isinstance(dataset, Dataset):
        parts.append(_blocks_in(dataset))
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


class ChunkSampler:
    """Each row once an epoch, in an order that decodes each chunk about once.

    The order depends only on the file's chunks, these arguments and the epoch. On an
    uncompressed pack it is a full shuffle. Give it to a DataLoader as `sampler=`.

    Args:
        dataset: A chunkwright.Dataset, or any Subset or ConcatDataset made of those.
        window: How many chunks of rows are mixed at a time. The default is 1024, or as many as
            the dataset's `memory` holds with room to spare.
        batch_size: The DataLoader's. It matters only with two workers or more.
        num_workers: The DataLoader's, so that each worker gets chunks of its own.
        rank: With `num_replicas`, this process's share. The default is torch.distributed's.
        drop_last: Leave out fewer than `num_replicas` rows, so that all ranks get as many.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        seed: int = 0,
        window: int | None = None,
        batch_size: int | None = None,
        num_workers: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
        drop_last: bool = False,
    ) -> None:
        workers = max(whole_number("num_workers", num_workers), 1)
        if workers > 1 and batch_size is None:
            raise OptionError("to split chunks among workers, give the DataLoader's batch_size too")
        block_rows, held, grouping = _blocks_in(dataset)
        self._order = EpochOrder(
            len(dataset),
            block_rows,
            _window(window, held, block_rows),
            whole_number("seed", seed),
            0,
            *_rank_and_count(rank, num_replicas),
            workers,
            whole_number("batch_size", 1 if batch_size is None else batch_size, 1),
            bool(drop_last),
            grouping,
        )
        self._checksum = grouping.checksum if grouping else 0
        self._start = self._given = 0

    @property
    def window(self) -> int:
        return self._order.window

    def set_epoch(self, epoch: int, *, start: int | None = None) -> None:
        """Choose the order. To resume, `start` is how many rows this rank has used of it.

        Naming the present epoch again keeps a place that was restored.
        """
        epoch = whole_number("epoch", epoch)
        if start is None:
            start = self._start if epoch == self._order.epoch else 0
        if whole_number("start", start) > len(self._order.share):
            raise OptionError(
                f"start={start} is past the {len(self._order.share)} rows of this rank's epoch"
            )
        self._order = replace(self._order, epoch=epoch)
        self._start = self._given = int(start)

    def state_dict(self) -> dict[str, int]:
        """The place after the rows given so far. A DataLoader with workers takes some ahead."""
        return self._settings() | {"start": self._given}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        for name, value in self._settings().items():
            if name != "epoch" and state.get(name) != value:
                raise OptionError(
                    f"cannot resume: the state has {name}={state.get(name)}, and this sampler "
                    f"{value}, which gives another order. Use the same file and arguments."
                )
        self.set_epoch(state["epoch"], start=state["start"])

    def _settings(self) -> dict[str, int]:
        settings = {field.name: getattr(self._order, field.name) for field in fields(self._order)}
        return settings | {"grouping": self._checksum}

    def __len__(self) -> int:
        return len(self._order.share) - self._start

    def __iter__(self) -> Iterator[int]:
        order, self._given = self._order, self._start
        for row in order.rows(self._start):
            self._given += 1
            yield row
        if order is self._order:
            self._start = 0


def _window(window: int | None, held: int | None, block_rows: int) -> int:
    if window is None:
        if held is not None and held < _FEWEST_HELD:
            warn(
                f"{block_rows:,} rows share their chunks, and the dataset's memory holds {held} "
                "such sets, so batches will be poorly mixed or slow. Raise memory=, or rewrite "
                "the file with chunkwright.pack(dataset, path, shuffle=True)."
            )
        return _DEFAULT_WINDOW if held is None else min(max(held * 3 // 4, 1), _DEFAULT_WINDOW)
    window = whole_number("window", window, 1)
    if held is not None and window > held:
        warn(
            f"the dataset keeps about {held} chunks of rows, so with window={window} each is "
            "decoded many times an epoch. Lower window, or raise the dataset's memory."
        )
    return window


def _rank_and_count(rank: int | None, ranks: int | None) -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        ranks = distributed.get_world_size() if ranks is None else ranks
        rank = distributed.get_rank() if rank is None and ranks > 1 else rank
    ranks = whole_number("num_replicas", 1 if ranks is None else ranks, 1)
    rank = 0 if rank is None and ranks == 1 else rank
    if rank is None or whole_number("rank", rank) >= ranks:
        raise OptionError(f"rank={rank} does not fit num_replicas={ranks}. Give 0 to {ranks - 1}.")
    return int(rank), ranks
