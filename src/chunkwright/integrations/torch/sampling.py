"""A sampler that shuffles through a window of chunks."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from chunkwright.datasets.epoch_order import EpochOrder, checksum
from chunkwright.errors import OptionError
from chunkwright.integrations.torch.blocks import Blocks, blocks_in, lengths_in, quotas_in
from chunkwright.model.messages import warn
from chunkwright.model.units import whole_number

_DEFAULT_WINDOW = 1024
_FEWEST_HELD = 4
"""With fewer chunks of rows than this in memory, the order is hardly a shuffle."""

_DEALING = ("ranks", "workers", "batch_size")
"""What may change in mid-epoch."""

_LATER_SETTINGS = {"weights": 0, "bucket_by": 0}
"""What the states of the first release lack."""


class ChunkSampler:
    """Each row once an epoch, in an order that decodes each chunk about once.

    The order depends only on the file's chunks, these arguments and the epoch. On an
    uncompressed pack it is a full shuffle. Give it to a DataLoader as `sampler=`.

    Args:
        dataset: A chunkwright.Dataset or Windows, or any Subset or ConcatDataset made of those.
        epoch: The epoch until `set_epoch` or a state names another.
        window: How many chunks of rows are mixed at a time. The default is 1024, or as many as
            the dataset's `memory` holds with room to spare.
        batch_size: The DataLoader's. It is needed for two workers or more, and for `bucket_by`.
        num_workers: The DataLoader's, so that each worker gets chunks of its own.
        rank: With `num_replicas`, this process's share. The default is torch.distributed's.
        drop_last: Leave out fewer than `num_replicas` rows, so that all ranks get as many.
        equal_steps: Have a rank repeat one row if it would take a step less than another. This is
            the default, but for datasets of one file each with neither `bucket_by` nor `weights`.
            Their order is as it always was, with a warning if the steps differ.
        bucket_by: A column, or a length for each row. Each batch gets rows of like length.
        weights: The share of an epoch that each part gives: each file of a Dataset, or each
            dataset of a ConcatDataset.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        seed: int = 0,
        epoch: int = 0,
        window: int | None = None,
        batch_size: int | None = None,
        num_workers: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
        drop_last: bool = False,
        equal_steps: bool | None = None,
        bucket_by: str | Sequence[int] | None = None,
        weights: Sequence[float] | None = None,
    ) -> None:
        workers = max(whole_number("num_workers", num_workers), 1)
        if workers > 1 and batch_size is None:
            raise OptionError("to split chunks among workers, give the DataLoader's batch_size too")
        if bucket_by is not None and batch_size is None:
            raise OptionError("to fill batches by length, give the DataLoader's batch_size too")
        blocks = blocks_in(dataset)
        plain = equal_steps is None and bucket_by is None and weights is None
        self._keeps_order = plain and blocks.single_files
        """Runs that began with the first release must go on in the same order."""
        self._equal_steps = equal_steps is None or bool(equal_steps)
        self._awaits_group = num_replicas is None and _process_group() is None
        self._whole = self._order = order = EpochOrder(
            len(dataset),
            blocks.most_rows,
            _window(window, blocks),
            whole_number("seed", seed),
            whole_number("epoch", epoch),
            *_rank_and_count(rank, num_replicas),
            workers,
            whole_number("batch_size", 1 if batch_size is None else batch_size, 1),
            bool(drop_last),
            blocks.grouping,
            pad=self._equal_steps and not self._keeps_order,
            quotas=() if weights is None else quotas_in(blocks, weights),
            field_lengths=None if bucket_by is None else lengths_in(dataset, bucket_by),
        )
        self._settings = {
            **{name: getattr(order, name) for name in ("length", "block_rows", "window", "seed")},
            "drop_last": order.drop_last,
            "grouping": order.grouping.checksum if order.grouping else 0,
            "weights": checksum([(each.slots.stop, each.rows) for each in order.quotas]),
            "bucket_by": 0 if order.field_lengths is None else checksum(order.field_lengths),
        }
        self._earlier: list[list[int]] = []
        """For each time that this epoch was dealt otherwise: how, and the rows used per rank."""
        self._start = self._given = 0
        self._epoch_chosen = self._loader_resumed = False
        self._unread = False
        """An iterator has been made, and has given nothing yet."""
        if self._keeps_order and order.steps_differ:
            warn(
                f"{order.length:,} rows do not divide among {order.ranks} ranks, so some may take "
                "a step more than others, and training would hang. Give equal_steps=True to "
                "repeat a row, drop_last=True to leave some out, or equal_steps=False to accept it."
            )

    @property
    def window(self) -> int:
        return self._whole.window

    @property
    def epoch(self) -> int:
        return self._whole.epoch

    @property
    def rank(self) -> int:
        self._join_group()
        return self._whole.rank

    @property
    def num_replicas(self) -> int:
        self._join_group()
        return self._whole.ranks

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """PyTorch's DistributedSampler, for `isinstance`, if this one divides rows among ranks.

        Lightning divides the rows of any other sampler. A base class would stop it from doing so
        for one that gives every row, too.
        """
        data = sys.modules.get("torch.utils.data")
        divides = data and "_unread" in vars(self) and self.num_replicas > 1
        return data.DistributedSampler if data and divides else type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as what it is, which `__class__` may not say."""
        return object.__new__, (type(self),), vars(self)

    def set_epoch(self, epoch: int, *, start: int | None = None) -> None:
        """Choose the order. To resume, `start` is how many rows this rank has used of it.

        Naming the present epoch again keeps a place that was restored.
        """
        self._join_group()
        epoch = whole_number("epoch", epoch)
        if start is not None:
            count = (self._order if epoch == self.epoch else self._whole).count
            if whole_number("start", start) > count:
                raise OptionError(f"start={start} is past the {count} rows of this rank's epoch")
        self._epoch_chosen = True
        if epoch != self.epoch:
            self._go_to(epoch, [], 0)
        if start is not None:
            self._start = self._given = int(start)
            self._loader_resumed = False

    def state_dict(self) -> dict[str, Any]:
        """The place after the rows given so far. A DataLoader with workers takes some ahead."""
        self._join_group()
        place = {name: getattr(self._whole, name) for name in ("epoch", "rank", *_DEALING)}
        earlier = [list(each) for each in self._earlier]
        return self._settings | place | {"start": self._given, "earlier": earlier}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the state of any rank, if all had taken equally many steps.

        The numbers of ranks and workers and the batch size may have changed. The rows that are
        left of the epoch are then shared out anew.
        """
        self._join_group()
        saved = {**_LATER_SETTINGS, "earlier": [], **state}
        for name, value in self._settings.items():
            if saved.get(name) != value:
                told = f"{name}={saved.get(name)}, and this sampler {value}"
                told = f"other {name}=" if name in _LATER_SETTINGS else told
                raise OptionError(
                    f"cannot resume: the state has {told}, which gives another order. Use the "
                    "same file and arguments."
                )
        # StatefulDataLoader loads a state only as its loop begins, and so after `set_epoch`.
        by_loader, self._unread = self._unread, False
        if by_loader and self.epoch > saved["epoch"]:
            return
        stages = [*saved["earlier"], [saved[name] for name in (*_DEALING, "start")]]
        self._resume(saved["epoch"], stages, saved["rank"])
        # Lightning has the workers read ahead before it names the epoch after a finished one.
        least = self._order.batch_size if self._order.drop_last else 1
        if by_loader and not self._epoch_chosen and self._start and len(self) < least:
            self._go_to(self.epoch + 1, [], 0)
        self._loader_resumed = by_loader

    def __len__(self) -> int:
        self._join_group()
        # Lightning takes the length of a loader that it has resumed for that of every epoch.
        return self._whole.count if self._loader_resumed else self._order.count - self._start

    def __iter__(self) -> Iterator[int]:
        self._join_group()
        self._given, self._unread = self._start, True
        return self._rows()

    def _rows(self) -> Iterator[int]:
        order, self._given, self._unread = self._order, self._start, False
        for row in order.rows(self._start):
            self._given += 1
            yield row
        if order is self._order:
            self._go_to(self.epoch, [], 0)
            self._given = self._order.count

    def _resume(self, epoch: int, stages: list[list[int]], rank: int) -> None:
        """Go on after `stages`, the last of which tells how far `rank` had got."""
        *earlier, (*dealing, start) = stages
        saved = _dealt(self._after(epoch, earlier), dealing, rank)
        if start >= saved.count > 0:  # Longer shares ended in the same step.
            self._go_to(epoch, [], 0)
            self._start = self._given = self._order.count
        elif dealing == [getattr(self._whole, name) for name in _DEALING]:
            self._go_to(epoch, earlier, start)
        else:
            self._go_to(epoch, stages if start else earlier, 0)

    def _go_to(self, epoch: int, earlier: list[list[int]], start: int) -> None:
        self._whole = replace(self._whole, epoch=epoch)
        self._order = self._after(epoch, earlier)
        self._earlier = [list(each) for each in earlier]
        self._start = self._given = min(start, self._order.count)
        self._loader_resumed = False

    def _after(self, epoch: int, stages: list[list[int]]) -> EpochOrder:
        """This rank's order of the rows that are left of an epoch after `stages`."""
        order = whole = replace(self._whole, epoch=epoch)
        for *dealing, start in stages:
            order = replace(_dealt(order, dealing, 0).remainder(start), pad=self._equal_steps)
        return _dealt(order, [getattr(whole, name) for name in _DEALING], whole.rank)

    def _join_group(self) -> None:
        """Take the ranks of a process group that began after this sampler was made."""
        if not self._awaits_group or (group := _process_group()) is None:
            return
        self._awaits_group = False
        if group.get_world_size() == 1:
            return
        if self._keeps_order:
            warn(
                "this ChunkSampler was made before the ranks were started, so it gives every row "
                "to each. Lightning then divides them, but mixes up the chunks. Make it later, "
                "as in train_dataloader(), or give equal_steps=True to have it divide them."
            )
            return
        stage = [*(getattr(self._whole, name) for name in _DEALING), self._start]
        self._whole = replace(self._whole, rank=group.get_rank(), ranks=group.get_world_size())
        self._resume(self.epoch, [*self._earlier, stage], 0)


def _dealt(order: EpochOrder, dealing: Sequence[int], rank: int) -> EpochOrder:
    ranks, workers, batch_size = dealing
    return replace(order, rank=rank, ranks=ranks, workers=workers, batch_size=batch_size)


def _window(window: int | None, blocks: Blocks) -> int:
    held = blocks.held
    if window is None:
        if held is not None and held < _FEWEST_HELD:
            warn(
                f"{blocks.most_rows:,} rows share their chunks, and the dataset's memory holds "
                f"{held} such sets, so batches will be poorly mixed or slow. {blocks.remedy}"
            )
        most = min(_DEFAULT_WINDOW, blocks.most_mixed or _DEFAULT_WINDOW)
        return most if held is None else min(max(held * 3 // 4, 1), most)
    window = whole_number("window", window, 1)
    if held is not None and window > held:
        warn(
            f"the dataset keeps about {held} chunks of rows, so with window={window} each is "
            "decoded many times an epoch. Lower window, or raise the dataset's memory."
        )
    return window


def _process_group() -> Any:
    """`torch.distributed`, if it has been started."""
    distributed = sys.modules.get("torch.distributed")
    started = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if started else None


def _rank_and_count(rank: int | None, ranks: int | None) -> tuple[int, int]:
    if group := _process_group():
        ranks = group.get_world_size() if ranks is None else ranks
        rank = group.get_rank() if rank is None and ranks > 1 else rank
    ranks = whole_number("num_replicas", 1 if ranks is None else ranks, 1)
    rank = 0 if rank is None and ranks == 1 else rank
    if rank is None or whole_number("rank", rank) >= ranks:
        raise OptionError(f"rank={rank} does not fit num_replicas={ranks}. Give 0 to {ranks - 1}.")
    return int(rank), ranks
