"""Values that are not in memory, copied into an array within its file's budget."""

from contextlib import ExitStack
from typing import Any

from chunkwright.arrays.session import Session
from chunkwright.arrays.streams import Stream
from chunkwright.arrays.views import SelectionTarget, SlicedSource
from chunkwright.engine.access import open_access
from chunkwright.engine.transfer import Transfer
from chunkwright.errors import BudgetError
from chunkwright.formats.backing import Backing
from chunkwright.planning.strategy import Strategy, choose_strategy


def copy_into(target: SelectionTarget, values: Any, session: Session, *, blank: bool) -> None:
    """`blank` says that the array is new, and will be deleted if this fails."""

    def transfer(source: Backing) -> Transfer:
        ends = open_access(source, session.workers), open_access(target, session.workers)
        return Transfer(*ends, blank=blank)

    def in_order(rows: Backing) -> bool:
        try:
            return blank and _strategy(transfer(rows), session).kind == "one pass"
        except BudgetError:
            return False

    try:
        with ExitStack() as stack:
            source: Backing
            if isinstance(values, Stream):
                folder = session.scratch or "."
                source = stack.enter_context(values._backing(target, folder, in_order))
            else:
                source = SlicedSource(values, target)
            run_transfer(transfer(source), session)
    except BaseException:
        if target.written:
            session.pending.fail()
        raise


def run_transfer(transfer: Transfer, session: Session) -> None:
    if transfer.idle:
        return
    strategy = _strategy(transfer, session)
    if strategy.memory_nbytes > session.spare_memory:
        with session.writing():
            session.flush()
    transfer.run(strategy, session.scratch)


def _strategy(transfer: Transfer, session: Session) -> Strategy:
    """A copy that does not fit beside the write buffer takes the whole budget."""
    job, cores = transfer.job(spillable=session.scratch is not None), session.workers.threads
    try:
        return choose_strategy(job, session.spare_memory, cores)
    except BudgetError:
        return choose_strategy(job, session.memory, cores)
