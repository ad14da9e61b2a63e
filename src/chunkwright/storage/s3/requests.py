"""Getting a request through to a bucket: its region, its keys, retries and what a refusal means."""

import functools
import itertools
import random
import re
import threading
import time
import urllib.request
from collections.abc import Callable
from datetime import timedelta
from http.client import HTTPException
from typing import Any, Literal, TypeVar
from urllib.error import HTTPError

from botocore.exceptions import BotoCoreError, ClientError
from obstore.exceptions import BaseError
from obstore.store import S3Store

from chunkwright.errors import (
    Error,
    FileError,
    MissingFileError,
    OptionError,
    PermissionDeniedError,
)
from chunkwright.storage.s3.settings import AwsSettings, current_settings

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
