"""Getting a request through to a bucket: its region, its keys, retries and what a refusal means.

The settings are AWS's usual ones. botocore finds the keys, so that every source of them works.
"""

import functools
import itertools
import os
import random
import re
import threading
import time
import urllib.request
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from http.client import HTTPException
from typing import Any, Literal, TypeVar
from urllib.error import HTTPError

from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ConfigParseError, ProfileNotFound
from botocore.session import Session
from obstore.exceptions import BaseError
from obstore.store import S3Store

from chunkwright.errors import (
    Error,
    FileError,
    MissingFileError,
    OptionError,
    PermissionDeniedError,
)
from chunkwright.model.messages import suggestion

_KEY_SECONDS = 2
"""Near their expiry botocore renews keys each time that it is asked, so it is asked rarely."""

_Result = TypeVar("_Result")

Kind = Literal["brief", "long", "botocore"]
"""A client: obstore's for prompt answers, obstore's for large writes, or botocore's."""

_BUSY_SECONDS = 600
_UNREACHABLE_SECONDS = 30
_LONGEST_PAUSE_SECONDS = 10
_SILENCE_SECONDS = 30

_BUSY_CODE = re.compile(
    r"(?:<Code>|code: )(?:SlowDown\w*|RequestTimeout\w*|InternalError|ServiceUnavailable"
    r"|Throttling\w*|RequestLimitExceeded|OperationAborted|IncompleteBody)"
)
_BUSY_STATUS = re.compile(r"status code: (?:408|429|50[0234])|kind: Timeout|ReadTimeoutError")
_UNREACHABLE = re.compile(r"HTTP error: |Connection\w*Error|ConnectTimeoutError")
_WRONG_REGION = re.compile(
    r"BareRedirect|<Code>(?:AuthorizationHeaderMalformed|PermanentRedirect|IllegalLocation)"
)
_DENIED = re.compile(r"status code: 40[13]|(?:<Code>|code: )(?:AccessDenied|\w+Token)")
_WRONG_KEYS = re.compile(r"<Code>(?:InvalidAccessKeyId|SignatureDoesNotMatch|\w+Token)")


class AwsSettings:
    def __init__(self) -> None:
        # botocore would look for a profile of either name, and fail if there are no files.
        unnamed = os.environ.get("AWS_PROFILE") in ("", "default")
        self._session = Session({"profile": (None, None, None, None)} if unnamed else None)
        self._lock = threading.Lock()
        self._keys: dict[str, Any] = {}
        self._keys_until = 0.0
        self.max_attempts = _max_attempts()
        with self._reading():
            profile = self._session.get_scoped_config()
            region = _variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region")
            self.region: str = region or "us-east-1"
            self._session.set_config_variable("region", self.region)
            endpoint = _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
            if endpoint is None and profile.keys() & {"endpoint_url", "services"}:
                endpoint = self._session.create_client("s3").meta.endpoint_url
                # Amazon's own address depends on the bucket's region, which is not known yet.
                if "endpoint_url" not in profile and endpoint.endswith(".amazonaws.com"):
                    endpoint = None
            self.endpoint = endpoint and endpoint.rstrip("/")
            unsigned = _variable("AWS_NO_SIGN_REQUEST", "AWS_SKIP_SIGNATURE") or ""
            self.signs = unsigned.lower() not in ("1", "true", "yes", "on")

    def keys(self, *, fresh: bool = False) -> dict[str, Any]:
        """The keys of the moment in obstore's terms, or none if requests go unsigned."""
        with self._lock, self._reading():
            if self.signs and (fresh or time.monotonic() > self._keys_until):
                # To search in vain takes seconds, so only a refusal leads to a second search.
                self._keys_until = float("inf")
                try:
                    if credentials := self._session.get_credentials():
                        names = "access_key_id", "secret_access_key", "session_token"
                        found = zip(names, credentials.get_frozen_credentials(), strict=False)
                        self._keys = {name: value for name, value in found if value}
                        self._keys_until = time.monotonic() + _KEY_SECONDS
                except BaseException:
                    self._keys_until = 0.0
                    raise
            return self._keys

    def client(self, region: str) -> Any:
        """botocore's own client, for what obstore cannot ask."""
        config = Config(
            connect_timeout=10,
            read_timeout=600,
            retries={"total_max_attempts": 1},
            s3={"addressing_style": "path"},
        )
        with self._lock, self._reading():
            return self._session.create_client(
                "s3", region, endpoint_url=self.endpoint, config=config
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ProfileNotFound as error:
            name = error.kwargs["profile"]
            raise OptionError(
                f"AWS_PROFILE names {name!r}, but no AWS settings file has that profile. "
                + suggestion(name, self._session.available_profiles, "profiles")
            ) from None
        except ConfigParseError as error:
            # The parser's own message would quote the line, which may hold a secret.
            path = error.kwargs["path"]
            raise OptionError(f"{path!r} is not a valid AWS settings file. Mend it.") from None
        except (BotoCoreError, ClientError, OSError, RuntimeError, ValueError) as error:
            raise PermissionDeniedError(
                f"cannot get AWS keys: {str(error).strip().rstrip('.')}. Check the profile, or "
                "sign in again."
            ) from None


def current_settings() -> AwsSettings:
    """Shared by all stores of a process, until a variable or a settings file changes."""
    state: list[Hashable] = [item for item in os.environ.items() if item[0].startswith("AWS_")]
    for path in (
        _variable("AWS_CONFIG_FILE") or "~/.aws/config",
        _variable("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials",
    ):
        with suppress(OSError):
            if os.path.isfile(path := os.path.expanduser(path)):
                state.append((path, os.stat(path).st_mtime_ns))
    return _settings_for(frozenset(state))


@functools.lru_cache(maxsize=1)
def _settings_for(state: Hashable) -> AwsSettings:
    return AwsSettings()


def _max_attempts() -> int | None:
    if (text := _variable("AWS_MAX_ATTEMPTS")) is None:
        return None
    if not text.isdecimal() or int(text) < 1:
        raise OptionError(f"AWS_MAX_ATTEMPTS is {text!r}. Set it to a whole number from 1 up.")
    return int(text)


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


class Connection:
    def __init__(self, settings: AwsSettings, bucket: str) -> None:
        self._settings, self._bucket, self._region = settings, bucket, settings.region
        self._clients: dict[Kind, tuple[object, Any]] = {}
        self._lock = threading.Lock()
        self._answers = False
        """Only a server that has answered is waited for, so that a wrong address fails soon."""

    def request(
        self,
        verb: str,
        place: str,
        send: Callable[[Any], _Result],
        kind: Kind,
        pause: Callable[[float], None],
    ) -> _Result:
        """Call `send` with a client until it succeeds, or there is no point in going on."""
        began, moved, renewed = time.monotonic(), False, False
        for attempt in itertools.count(1):
            keys, region = self._settings.keys(), self._region
            try:
                result = send(self._client(kind, keys, region))
            except Error:
                raise
            except (BaseError, BotoCoreError, ClientError, OSError) as error:
                text = _text(error)
            else:
                self._answers = True
                return result
            if not moved and _WRONG_REGION.search(text):
                moved, self._region = True, self._find_region(text) or self._region
                if self._region != region:
                    continue
            if not renewed and _DENIED.search(text) and self._settings.keys(fresh=True) != keys:
                renewed = True
                continue
            if not self._worth_repeating(text, attempt, time.monotonic() - began):
                break
            pause(min(0.1 * 2 ** min(attempt, 10), _LONGEST_PAUSE_SECONDS) * random.uniform(0.5, 1))
        raise _failure(text, verb, place, signed=bool(keys))

    def _worth_repeating(self, text: str, attempt: int, seconds: float) -> bool:
        said_busy = _BUSY_CODE.search(text)
        busy = said_busy or _BUSY_STATUS.search(text)
        if not (busy or _UNREACHABLE.search(text)):
            return False
        if self._settings.max_attempts is not None:
            return attempt < self._settings.max_attempts
        if not (said_busy or self._answers):
            return False
        # A single attempt that timed out can use up all the time.
        if attempt < 3 or seconds < (_BUSY_SECONDS if busy else _UNREACHABLE_SECONDS):
            return True
        self._answers = False
        return False

    def _client(self, kind: Kind, keys: dict[str, Any], region: str) -> Any:
        with self._lock:
            made_for, client = self._clients.get(kind, (None, None))
            if made_for != (keys, region):
                if kind == "botocore":
                    client = self._settings.client(region)
                else:
                    client = self._store(keys, region, brief=kind == "brief")
                self._clients[kind] = (keys, region), client
            return client

    def _store(self, keys: dict[str, Any], region: str, *, brief: bool) -> S3Store:
        config: Any = {"region": region, **(keys or {"skip_signature": True})}
        options: Any = {"connect_timeout": "10s", "timeout": "10m"}
        if endpoint := self._settings.endpoint:
            if not re.fullmatch(r"(?i)https?://[^\s/]+\S*", endpoint):
                raise OptionError(f"the S3 endpoint {endpoint!r} is no URL. Write https://HOST.")
            config["endpoint"] = endpoint
            options["allow_http"] = endpoint.lower().startswith("http://")
        if brief:
            options["read_timeout"] = timedelta(seconds=_SILENCE_SECONDS)
        # obstore's own retries repeat one part of a large value, where ours repeat all of it.
        retries: Any = {
            "max_retries": 0 if self._settings.max_attempts else 4,
            "retry_timeout": timedelta(seconds=10),
            "backoff": {"max_backoff": timedelta(seconds=0.25)},
        }
        try:
            return S3Store(self._bucket, client_options=options, retry_config=retries, **config)
        except BaseError as error:
            raise OptionError(f"the AWS settings are not valid: {_summary(str(error))}.") from None

    def _find_region(self, refusal: str) -> str | None:
        """S3 tells anyone where a bucket is, in a header that obstore does not pass on."""
        if said := re.search(r"<Region>([\w-]+)</Region>", refusal):
            return said[1]
        endpoint = self._settings.endpoint or f"https://s3.{self._region}.amazonaws.com"
        request = urllib.request.Request(f"{endpoint}/{self._bucket}", method="HEAD")
        try:
            reply = urllib.request.urlopen(request, timeout=10)
        except HTTPError as error:
            reply = error
        except (OSError, HTTPException):
            return None
        with reply:
            region: str = reply.headers.get("x-amz-bucket-region", "")
        return region if re.fullmatch(r"[\w-]+", region) else None


def connection_to(bucket: str) -> Connection:
    return _connection(current_settings(), bucket)


_connection = functools.lru_cache(maxsize=16)(Connection)


def _text(error: Exception) -> str:
    """Either library's error in the form of obstore's, which quotes the server."""
    if isinstance(error, ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        fields = error.response.get("Error", {}).items()
        return f"status code: {status} " + "".join(f"<{k}>{v}</{k}>" for k, v in fields)
    return f"{error}\n{type(error).__name__}"


def _failure(text: str, verb: str, place: str, *, signed: bool) -> FileError:
    action = f"cannot {verb} {place!r}"
    said = f"{action}: {_summary(text)}."
    if "NoSuchBucket" in text:
        return MissingFileError(f"{action}: there is no such bucket. Check its name.")
    if re.search("InvalidObjectState|ObjectNotInActiveTier", text):
        return FileError(
            f"{action}: the object is archived, in a storage class such as Glacier. Restore it "
            "(aws s3api restore-object), and try again."
        )
    if _DENIED.search(text):
        if not signed:
            return PermissionDeniedError(
                f"{said} The request had no keys. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY or AWS_PROFILE, and unset any AWS_NO_SIGN_REQUEST."
            )
        if verb in ("write", "delete") and not _WRONG_KEYS.search(text):
            right = "s3:PutObject" if verb == "write" else "s3:DeleteObject"
            return PermissionDeniedError(
                f"{said} These keys have no permission to {verb} there. Ask for {right}.",
                permission=right,
            )
        return PermissionDeniedError(
            f"{said} Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE; for a "
            "public bucket, set AWS_NO_SIGN_REQUEST=true."
        )
    if _WRONG_REGION.search(text):
        return FileError(f"{said} The bucket is in another region. Check AWS_ENDPOINT_URL.")
    if _BUSY_CODE.search(text):
        return FileError(f"{said} The server stayed busy. Try later; --resume keeps finished work.")
    return FileError(f"{said} Check the network, keys, AWS_ENDPOINT_URL and AWS_REGION.")


def _summary(text: str) -> str:
    """The server's own sentence if it sent one, without obstore's debugging dump."""
    said = re.search(r"<Message>(.*?)</Message>", text)
    return (said[1] if said else text.partition("\n")[0]).rstrip(". ")
