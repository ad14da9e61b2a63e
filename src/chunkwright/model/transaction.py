"""How a tree's changes are committed, and how a reader keeps to one commit, in every format."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

from chunkwright.errors import ClosedError


class Snapshot:
    """The commit that a handle reads. This base serves what no other handle commits to."""

    def stale(self) -> bool:
        """Whether another handle has begun a commit, so that what was read may be a mixture."""
        return False

    def refresh(self) -> None:
        """Move on to the last commit."""

    def block_commits(self) -> AbstractContextManager[None]:
        """Ask a writer to wait with its next commit."""
        return nullcontext()


class Participant:
    """Something that keeps part of a transaction in memory, such as a format's metadata."""

    def before_commit(self) -> None:
        """Write what was held back."""

    def after_commit(self) -> None:
        """Note that what was held back is now stored."""

    def after_rollback(self) -> None:
        """Forget what was held back, and what was known of the file."""


class Transaction(ABC):
    """The changes to a file or store since its last commit. When it ends, the next one begins.

    A commit protocol fills in `_commit`, `_rollback` and `_release`. The caller keeps `commit`,
    `rollback` and `close` apart from other threads' changes.
    """

    location: str
    _participants: tuple[Participant, ...] = ()

    @property
    @abstractmethod
    def closed(self) -> bool:
        """Whether it was closed, by `close` or by a failure that it could not undo."""

    def enlist(self, participant: Participant) -> None:
        """Tell `participant` of each commit and rollback from now on."""
        self._participants += (participant,)

    def hide_partial_commits(self, *, overwrites: bool) -> None:  # noqa: B027
        """From now on, spend a little more to keep a half-applied commit from stock readers.

        Without `overwrites`, no cell changes that they can see before the commit.
        """

    def commit(self) -> None:
        """Make all changes visible at once. A new file appears now."""
        self._check_open()
        self._complete(last=False)

    def rollback(self) -> None:
        """Forget all changes since the last commit."""
        self._check_open()
        try:
            self._rollback()
        finally:
            if not self.closed:
                for participant in self._participants:
                    participant.after_rollback()

    def close(self, *, commit: bool = False) -> None:
        """Commit or roll back, and let go even if that fails. Closing again does nothing."""
        try:
            if commit and not self.closed:
                self._complete(last=True)
        finally:
            self._participants = ()
            self._release()

    @abstractmethod
    def _commit(self, *, last: bool) -> None:
        """Store the changes. If `last`, no transaction need follow."""

    @abstractmethod
    def _rollback(self) -> None:
        """Drop the changes."""

    @abstractmethod
    def _release(self) -> None:
        """Drop any changes, and let go of locks and handles. It may be called again."""

    def _complete(self, *, last: bool) -> None:
        for participant in self._participants:
            participant.before_commit()
        self._commit(last=last)
        for participant in self._participants:
            participant.after_commit()

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedError(
                f"this handle on {self.location!r} is closed, or belongs to another process. "
                "Open the file again."
            )
