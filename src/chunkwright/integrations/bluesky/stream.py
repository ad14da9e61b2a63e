"""The documents that point Bluesky's consumers at a log."""

import os
import threading
import uuid
from collections.abc import Iterable, Mapping

from chunkwright.errors import OptionError, UnsupportedError
from chunkwright.integrations.bluesky.documents import HDF5, ZARR, Document, data_key, file_uri
from chunkwright.logs.column import StoredColumn
from chunkwright.logs.log import Log, announce, is_zarr


class LogStream:
    """One run's view of a log, in which each frame is an event.

    Once a column has been described or announced, its type no longer widens.

    Args:
        keys: The columns to stream, or a mapping from those to their data keys. The default is
            all, with "-" in place of "/".
        start: The first frame of the run, for a log that holds earlier ones.
    """

    def __init__(
        self, log: Log, *, keys: Iterable[str] | Mapping[str, str] | None = None, start: int = 0
    ) -> None:
        self._log, self._start = log, start
        self._zarr, self._lock = is_zarr(log), threading.RLock()
        keys = [keys] if isinstance(keys, str) else keys
        self._keys = keys if keys is None or isinstance(keys, Mapping) else _default_keys(keys)
        self._resources: dict[str, str] = {}
        self._announced = self._datums = 0
        if not 0 <= start <= len(log):
            raise OptionError(f"start={start} lies outside the {len(log)} frames of {log.path!r}")
        if start and self._zarr:
            raise UnsupportedError(
                f"Tiled can read {log.path!r} only from its first frame, as it is Zarr. Give each "
                "run a group of its own, or log to HDF5."
            )

    @property
    def index(self) -> int:
        """How many of the run's events are committed."""
        return max(self._log.committed - self._start, 0)

    def data_keys(self) -> dict[str, Document]:
        """The data keys for the descriptor. The log must have a frame, committed or not."""
        return {key: self._data_key(key, column) for key, column in self._columns().items()}

    def documents(
        self, index: int | None = None, *, descriptor: Document | None = None
    ) -> list[tuple[str, Document]]:
        """Announce the events committed since the last call, but none from `index` on.

        The first that there are come with a stream_resource for each key. A RunEngine fills in
        the run, the descriptor and the sequence numbers; without one, give the `descriptor`.
        """
        with self._lock:
            start = self._announced
            stop = self.index if index is None else min(index, self.index)
            if stop <= start:
                return []
            columns, documents = self._columns(self._start + stop), []
            for key in columns if not self._resources else ():
                resource = self._resource(key, columns[key])
                if descriptor is not None:
                    resource["run_start"] = descriptor["run_start"]
                documents.append(("stream_resource", resource))
            self._resources |= {each["data_key"]: each["uid"] for _, each in documents}
            for uid in self._resources.values():
                documents.append(("stream_datum", self._datum(uid, start, stop, descriptor)))
            self._announced, self._datums = stop, self._datums + 1
            return documents

    def _datum(self, resource: str, start: int, stop: int, descriptor: Document | None) -> Document:
        numbers = (start + 1, stop + 1) if descriptor else (0, 0)
        return {
            "uid": f"{resource}/{self._datums}",
            "stream_resource": resource,
            "descriptor": descriptor["uid"] if descriptor else "",
            "indices": {"start": start, "stop": stop},
            "seq_nums": {"start": numbers[0], "stop": numbers[1]},
        }

    def _resource(self, key: str, column: StoredColumn) -> Document:
        self._data_key(key, column)  # It refuses what cannot stream.
        parameters: Document = {"chunk_shape": column.chunks, "join_method": "stack"}
        if not self._zarr:
            parameters["dataset"] = column.path
        if self._start:
            parameters["slice"] = f"{self._start}:"  # Tiled ignores where a datum's indices start.
        return {
            "uid": str(uuid.uuid4()),
            "data_key": key,
            "mimetype": ZARR if self._zarr else HDF5,
            "uri": self._uri(column),
            "parameters": parameters,
        }

    def _data_key(self, key: str, column: StoredColumn) -> Document:
        return data_key(key, self._uri(column), column.type.dtype, column.type.shape)

    def _uri(self, column: StoredColumn) -> str:
        return file_uri(os.path.realpath(self._log.path) + (column.path if self._zarr else ""))

    def _columns(self, frames: int = 0) -> dict[str, StoredColumn]:
        """The columns to stream, by data key. The log must keep its first `frames` from now on."""
        columns = announce(self._log, self._keys, frames)
        keys = _default_keys(columns) if self._keys is None else self._keys
        if len(set(keys.values())) < len(keys):
            raise OptionError(
                f"two columns of the log {self._log.group!r} in {self._log.path!r} have one data "
                "key. Name them with keys=."
            )
        return {key: columns[name] for name, key in keys.items()}


def _default_keys(names: Iterable[str]) -> dict[str, str]:
    return {name: name.replace("/", "-") for name in names}
