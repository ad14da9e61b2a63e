"""Paths, URLs and file objects, as users give them.

A location is text that is safe to show and to record. One that is not a path is a subclass of
`str`, which also carries whatever else it takes to get there. Formatting or slicing it gives the
text alone, so another place is derived from it with `child`.
"""

import io
import os
import re
from collections.abc import Mapping
from typing import IO, Any, Self, TypeAlias

from chunkwright.errors import OptionError, UnsupportedError, WrongTypeError
from chunkwright.system import process

Place: TypeAlias = str | os.PathLike[str] | IO[bytes]
"""A path, a URL or a file object."""
StorageOptions: TypeAlias = Mapping[str, Any]

_URL = re.compile(r"([A-Za-z][\w+.:-]*)://(.*)", re.DOTALL)
_LOGIN_AND_HOST = re.compile(r"(?:\w*//)?[^/]*:[^/]*@[^/\\]+(?=[/\\])")
_HOST_WITH_QUERY = re.compile(r"[\w.:-]+(?=/[^?]*\?[\w-]+=)")
_SCHEMES = {
    **{name: name for name in ("https", "http", "s3", "gs", "az")},
    "s3a": "s3",
    "gcs": "gs",
    "azure": "az",
    "abfs": "az",
}


class Url(str):
    """A URL without its login and its query, which may be secret, and with its settings."""

    options: StorageOptions
    login: str
    """What stood before the host: USER:PASSWORD."""
    query: str

    def __new__(
        cls, text: str, options: StorageOptions | None = None, login: str = "", query: str = ""
    ) -> Self:
        url = super().__new__(cls, text)
        url.options, url.login, url.query = options or {}, login, query
        return url

    def __eq__(self, other: object) -> bool:
        """A query can say which file is meant."""
        return super().__eq__(other) is True and self.query == getattr(other, "query", self.query)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    @property
    def scheme(self) -> str:
        return self.partition("://")[0]

    @property
    def host(self) -> str:
        """The server, bucket or container."""
        return self.split("/")[2]

    @property
    def path(self) -> str:
        return "/".join(self.split("/")[3:])

    @property
    def is_web(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def names_folder(self) -> bool:
        return self.endswith("/") or not self.path

    @property
    def name(self) -> str:
        from urllib.parse import unquote

        name = self.rstrip("/").path.rpartition("/")[2]
        return unquote(name) if self.is_web else name

    @property
    def parent(self) -> "Url":
        return self.at(self.rstrip("/").path.rpartition("/")[0])

    def at(self, path: str) -> "Url":
        """Another path on the same host, reached in the same way."""
        text = f"{self.scheme}://{self.host}/{path}"
        return Url(text if path else text[:-1], self.options, self.login, self.query)

    def rstrip(self, characters: str | None = None, /) -> "Url":
        return Url(super().rstrip(characters), self.options, self.login, self.query)


class OpenFile(str):
    """A seekable binary file object, which stays its caller's to close."""

    stream: IO[bytes]
    owner: process.Owner

    def __new__(cls, stream: IO[bytes]) -> Self:
        # fsspec's files have a path, which for the web is a URL with its query.
        name = getattr(stream, "name", None) or getattr(stream, "path", None)
        name = os.path.basename(name.partition("?")[0]) if isinstance(name, str) else ""
        label = " ".join(filter(None, [type(stream).__name__, name, f"at {id(stream):#x}"]))
        location = super().__new__(cls, f"<{label}>")
        location.stream, location.owner = stream, process.Owner()
        return location

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.stream, io.FileIO | io.BufferedReader | io.BufferedRandom):
            raise UnsupportedError(f"{self} cannot go to another process. Give its path instead.")
        return OpenFile, (self.stream,)


class StoreObject(str):
    """A folder in one of zarr-python's stores. Its repr is not shown, as it may hold a secret."""

    store: Any
    folder: str
    name: str
    """What the store itself is called, in any process."""

    def __new__(cls, store: Any, folder: str = "", name: str = "") -> Self:
        name = name or f"<{type(store).__name__} at {id(store):#x}>"
        location = super().__new__(cls, f"{name}/{folder}" if folder else name)
        location.store, location.folder, location.name = store, folder, name
        return location

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreObject, (self.store, self.folder, self.name)


def location_of(path: object, storage_options: StorageOptions | None = None) -> str:
    """A user's name for a place as a location. `storage_options` matter only to a URL."""
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise WrongTypeError(
            f"storage_options must be a dict, not a {type(storage_options).__name__}."
        )
    if isinstance(path, Url) and storage_options:
        options = {**path.options, **_options_for(path, storage_options)}
        return Url(path, options, path.login, path.query)
    if isinstance(path, Url | OpenFile | StoreObject):
        return path
    if is_store_object(path):
        return _store_object(path)
    if is_file_object(path):
        return _open_file(path)
    if not isinstance(path, str | bytes | os.PathLike):
        shown = f"a {type(path).__name__}" if "://" in repr(path) else f"{path!r:.60}"
        raise WrongTypeError(f"a path, a URL, a file object or a Zarr store is needed, not {shown}")
    if isinstance(path, bytes) and b"\0" in path:
        raise OptionError("these bytes are not a path. Wrap a file's contents in an io.BytesIO.")
    location = os.fsdecode(path)
    if found := _URL.fullmatch(location.strip()):
        if found[1].lower() != "file":
            return location_of(_parse_url(found[1].lower(), found[2]), storage_options)
        from urllib.parse import unquote

        location = unquote(found[2].removeprefix("localhost"))
    _refuse_broken_url(location)
    if not location or "\0" in location:
        raise OptionError(f"{location!r} is not a path. Name a file.")
    return os.path.expanduser(location)


def _refuse_broken_url(location: str) -> None:
    """Refuse a path that was meant as a URL. It is not quoted, as it may hold a secret."""
    scheme, cut, _ = location.partition(":/")
    if cut and scheme in _SCHEMES and not os.path.isdir(f"{scheme}:"):
        raise OptionError(
            f"this URL has one slash after '{scheme}:', and needs two. pathlib and os.path drop "
            "the second, so keep a URL as a str."
        )
    host = _LOGIN_AND_HOST.match(location) or _HOST_WITH_QUERY.match(location)
    if "://" in location or (host and not _is_on_disk(host[0])):
        raise OptionError(
            "this looks like a URL, but does not start as one. Write it from its scheme on, as in "
            "https://HOST/PATH. If it is a path, start it with ./ and double no slash."
        )


def _is_on_disk(pattern: str) -> bool:
    import glob

    return os.path.lexists(pattern) or bool(glob.glob(pattern))


def url_of(location: str) -> Url:
    url = location_of(location)
    if not isinstance(url, Url):
        raise OptionError(f"{url!r} is not a URL. Write one such as s3://BUCKET/PATH.")
    return url


def is_file_object(thing: object) -> bool:
    return hasattr(thing, "read") and hasattr(thing, "seek")


def is_store_object(thing: object) -> bool:
    """Whether it is a `Store` or a `StorePath`, told without importing zarr-python."""
    holder = thing.store if type(thing).__name__ == "StorePath" else thing  # type: ignore[attr-defined]
    return hasattr(type(holder), "get_partial_values")


def is_remote(location: str) -> bool:
    """Whether it is anything but a path on this machine."""
    return isinstance(location, OpenFile | StoreObject) or "://" in location


def absolute(location: str) -> str:
    """The same place from any working directory."""
    return location if is_remote(location) else os.path.abspath(location)


def child(location: str, key: str) -> str:
    """What lies at `key` in a folder or under a URL. With no key, that place itself."""
    if not key:
        return location
    if isinstance(location, StoreObject):
        folder = f"{location.folder}/{key}".lstrip("/")
        return StoreObject(location.store, folder, location.name)
    if not isinstance(location, Url):
        return f"{location}/{key}"
    from urllib.parse import quote

    folder, key = location.rstrip("/").path, quote(key) if location.is_web else key
    return location.at(f"{folder}/{key}" if folder else key)


def _store_object(given: Any) -> str:
    """A `LocalStore` that has something to lose is taken as its folder, whose commits are safer."""
    is_path = type(given).__name__ == "StorePath"
    store, folder = (given.store, given.path) if is_path else (given, "")
    if type(store).__name__ == "LocalStore" and not store.read_only:
        path = store.root / folder
        if any((path / name).exists() for name in ("zarr.json", ".zgroup", ".zarray")):
            return str(path)
    return StoreObject(store, folder)


def _open_file(stream: Any) -> OpenFile:
    location = OpenFile(stream)
    if getattr(stream, "closed", False):
        raise OptionError(f"{location} is closed. Keep it open for as long as it is read.")
    if isinstance(stream, io.TextIOBase):
        raise WrongTypeError(f"{location} gives text. Open it with mode 'rb'.")
    for ability in "readable", "seekable":
        if hasattr(stream, ability) and not getattr(stream, ability)():
            raise UnsupportedError(
                f"{location} is not {ability}. Give a path, a URL, or the bytes in an io.BytesIO."
            )
    return location


def _parse_url(scheme: str, rest: str) -> Url:
    """The messages here quote nothing after the scheme, as a secret may be anywhere in it."""
    if scheme not in _SCHEMES:
        raise UnsupportedError(
            f"cannot open a URL that starts with {scheme}://. Those that work start with https://, "
            "http://, s3://, gs:// or az://. Or open it yourself, and pass the file object."
        )
    scheme, login, query = _SCHEMES[scheme], "", ""
    if scheme in ("http", "https"):
        rest, _, query = rest.partition("#")[0].partition("?")
        authority, slash, path = rest.partition("/")
        login, _, host = authority.rpartition("@")
        if not re.fullmatch(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::[0-9]{1,5})?", host):
            raise OptionError(
                f"this {scheme}:// URL names no server. Write {scheme}://HOST/PATH, and in a "
                "password write / as %2F, ? as %3F and # as %23."
            )
        rest = host + slash + path
    elif re.match(r"[^/]*[:@]", rest):
        raise OptionError(
            f"this {scheme}:// URL has more than a bucket before its path. Write "
            f"{scheme}://BUCKET/PATH, and give keys, an account or an endpoint in storage_options."
        )
    elif scheme == "az" and re.search(r"\?(?:.*&)?sig=", rest):
        rest, _, query = rest.rpartition("?")
    return Url(f"{scheme}://{rest}", None, login, query)


def _options_for(url: Url, given: StorageOptions) -> dict[str, Any]:
    """The settings for all URLs, then those under this one's scheme, then under its prefixes."""
    options, scoped = {}, {}
    for name, value in given.items():
        if name not in _SCHEMES and "://" not in str(name):
            options[name] = value
            continue
        prefix = f"{_SCHEMES[name]}:" if name in _SCHEMES else url_of(name).rstrip("/")
        if not isinstance(value, Mapping):
            raise WrongTypeError(f"storage_options for {prefix!r} must be a dict of settings.")
        if f"{url}/".startswith(f"{prefix}/"):
            scoped[prefix] = value
    for prefix in sorted(scoped, key=len):
        options.update(scoped[prefix])
    return options
