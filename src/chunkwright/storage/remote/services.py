"""The connection that serves a URL. Google's storage, Azure and the web are here; S3 is apart."""

import os
import re
import threading
from typing import Any

from obstore.store import AzureStore, GCSStore, HTTPStore

from chunkwright.errors import FileError, MissingFileError, OptionError, PermissionDeniedError
from chunkwright.storage.locations import Url
from chunkwright.storage.remote.requests import (
    CUT_SHORT,
    DENIED,
    PUBLIC,
    THROTTLED,
    Connection,
    Kind,
)
from chunkwright.storage.remote.settings import Settings, is_true, settings_of

_KEPT_CONNECTIONS = 32
_PLAIN_PATH = re.compile(r"(?:[\w~-][\w.~-]*(?:/|$))*", re.ASCII)

_connections: list[tuple[object, Connection]] = []
_lock = threading.Lock()


class _Service(Connection):
    _login_remedy: str
    _address_remedy = "Check the network, the keys and the endpoint"

    def __init__(self, settings: Settings, place: str) -> None:
        super().__init__(settings)
        self._place = place

    def _failure(self, text: str, verb: str, place: str, state: None) -> FileError:
        action = f"cannot {verb} {place!r}"
        said = f"{action}: {self._summary(text)}."
        if re.search("NoSuchBucket|ContainerNotFound|bucket does not exist", text):
            return MissingFileError(f"{action}: there is no such bucket. Check its name.")
        if DENIED.search(text) or re.search("(?i)token request", text):
            return PermissionDeniedError(f"{said} {self._login_remedy}.")
        if THROTTLED.search(text) or "status code: 503" in text:
            return FileError(f"{said} The server stayed busy. Try later.")
        if CUT_SHORT.search(text):
            return FileError(f"{action}: the server keeps cutting its reply short. Try later.")
        if re.search("(?i)certificate", text):
            return FileError(
                f"{action}: the server's certificate is not trusted. Name your organisation's "
                "authority in SSL_CERT_FILE."
            )
        if re.search("(?i)redirect", text):
            return FileError(
                f"{action}: the server's redirects lead nowhere, as when they want a login. "
                f"{self._login_remedy}."
            )
        return FileError(f"{said} {self._address_remedy}.")


class _Google(_Service):
    _login_remedy = f"Set GOOGLE_APPLICATION_CREDENTIALS; {PUBLIC}"

    def _connect(self, kind: Kind, state: None) -> Any:
        config = self.settings.store
        if is_true(config.get("skip_signature", os.environ.get("GOOGLE_SKIP_SIGNATURE"))):
            # For a write, obstore would still ask the machine's metadata service for a token.
            config = config | {"credential_provider": lambda: {"token": "", "expires_at": None}}
        endpoint = config.get("base_url") or os.environ.get("GOOGLE_BASE_URL")
        return self._store(GCSStore, self._place, kind, endpoint, config)


class _Azure(_Service):
    reads_suffixes = False
    _login_remedy = f"Check account_name, and account_key or sas_key; {PUBLIC}"

    def _connect(self, kind: Kind, state: None) -> Any:
        config = self.settings.store
        emulated = is_true(config.get("use_emulator", os.environ.get("AZURE_STORAGE_USE_EMULATOR")))
        if not (emulated or "account_name" in config or "AZURE_STORAGE_ACCOUNT_NAME" in os.environ):
            raise OptionError(
                f"az://{self._place} needs its storage account. Give account_name in "
                "storage_options, or set AZURE_STORAGE_ACCOUNT_NAME."
            )
        endpoint = config.get("endpoint") or os.environ.get("AZURE_STORAGE_ENDPOINT")
        return self._store(AzureStore, self._place, kind, endpoint, config)


class _Web(_Service):
    _busy_seconds = 30
    _login_remedy = (
        "Check the URL, which may have expired, or give a login in "
        "storage_options={'headers': {'Authorization': ...}}"
    )
    _address_remedy = "Check the URL and the network"

    def _connect(self, kind: Kind, state: None) -> Any:
        return self._store(HTTPStore, self._place, kind, self._place, {})


def connect(url: Url) -> tuple[Connection, str]:
    """The connection for a URL, and the URL's path as its clients take it.

    Equal settings share a connection, and so its open sockets, until the environment changes.
    """
    settings, place, path = settings_of(url), url.host, url.path
    kind: Any
    if url.scheme == "s3":
        from chunkwright.storage.remote.aws import S3Connection, current_settings

        kind, surroundings = S3Connection, [current_settings(settings)]
    else:
        kind = {"gs": _Google, "az": _Azure}.get(url.scheme, _Web)
        surroundings = []
    if url.is_web:
        # obstore would spell an unusual path in its own way, which a signature does not survive.
        base, path = (url.at(""), path) if _PLAIN_PATH.fullmatch(path) else (url, "")
        place = f"{base}?{url.query}" if url.query else str(base)
    variables = {k: v for k, v in os.environ.items() if re.match("(?i)GOOGLE|AZURE|.*_PROXY", k)}
    name = kind, place, settings, surroundings, variables
    with _lock:
        connection = next((each for known, each in _connections if known == name), None)
        if connection is None:
            connection = kind(settings, place, *surroundings)
            _connections[:] = [(name, connection), *_connections[: _KEPT_CONNECTIONS - 1]]
    return connection, path
