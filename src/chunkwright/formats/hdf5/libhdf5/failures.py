"""libhdf5's failures, as errors that name the object and the way out."""

from chunkwright.errors import CorruptError, Error, FileError

LIBRARY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError)
"""h5py picks among these by libhdf5's error code, whatever the cause."""

_WRITING = ("write", "create", "resize", "delete", "set")


def damaged(action: str, label: str, error: BaseException) -> CorruptError:
    return CorruptError(
        f"cannot {action} {label}: {_words(error)}",
        cause=_words(error),
        remedy="The file may be damaged: restore it from a good copy, or run `chunkwright verify "
        "FILE` to see what can still be read.",
    )


class translated:
    """Turns what h5py raises in a block into our errors. `action` and `label` follow "cannot"."""

    __slots__ = ("action", "label")

    def __init__(self, action: str, label: str) -> None:
        self.action, self.label = action, label

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if not isinstance(error, LIBRARY_ERRORS) or isinstance(error, Error):
            return
        if self.action.startswith(_WRITING):
            raise FileError(f"cannot {self.action} {self.label}: {_words(error)}") from error
        raise damaged(self.action, self.label, error) from error


def _words(error: BaseException) -> str:
    return str(error.args[-1] if error.args else type(error).__name__).rstrip(". ")
