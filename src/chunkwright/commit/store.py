"""What the protocols for a folder and for a bucket share: an open store of keys, and its format."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from chunkwright.errors import ExistsError
from chunkwright.model.transaction import Snapshot, Transaction
from chunkwright.storage.keys import KeyStore


class StoreFormat(ABC):
    """What a commit protocol must know about the meaning of a store's keys."""

    name: str
    group_names: tuple[str, ...]
    """A folder that holds a file of one of these names is a group."""
    node_names: tuple[str, ...]
    """A folder that holds a file of one of these names is a group or an array."""

    @abstractmethod
    def is_metadata(self, key: str) -> bool:
        """Whether the key says what the keys beside and below it mean."""

    @abstractmethod
    def is_chunk(self, key: str) -> bool:
        """Whether some array could keep a chunk under the key."""

    @abstractmethod
    def writing_order(self, key: str) -> Any:
        """Sort keys so that no part of a store appears before it is whole."""

    @abstractmethod
    def is_in(self, store: KeyStore) -> bool:
        """Whether the top of `store` has the metadata of a group or an array."""

    @abstractmethod
    def is_intact(self, store: KeyStore) -> bool:
        """Whether that metadata can be parsed."""

    @abstractmethod
    def check_deletable(self, store: KeyStore, folder: str) -> None:
        """Raise if `folder` holds a file that is no part of the format, and would be lost."""

    def foreign(self, location: str) -> ExistsError:
        """The refusal to replace what is not of this format."""
        return ExistsError(
            errno.EEXIST,
            f"cannot write {location!r}: it holds something other than a {self.name} store, which "
            "is never replaced. Remove it, or choose another name.",
        )


class OpenStore(Snapshot):
    """A store as one handle sees it. This base serves one that no commit of ours changes."""

    new = False
    """The store starts empty, and appears at the first commit."""
    top = ""
    """The folder of the node that was opened."""

    def __init__(self, store: KeyStore) -> None:
        self.store = store
        """After a commit or a refresh this may be another object."""

    def close(self, *, commit: bool = False) -> None:
        self.store.close()


class StoreTransaction(Transaction, OpenStore):
    """Changes to a store. Chunks go to `store` as they come, and metadata at the commit."""

    metadata: Mapping[str, bytes] = {}
    """What the next commit writes last, by key. A participant sets it before each commit."""

    def declare(self, documents: Mapping[str, bytes]) -> None:
        """Tell a `nodes_only` store of an array and its groups, before any of its chunks."""

    def check_writable(self) -> None:
        """Raise if the store can take no more changes."""
        self._check_open()
