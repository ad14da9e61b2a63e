"""Getting a request through to a server: clients, retries, and what a refusal means."""

import itertools
import random
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal, TypeVar

from obstore.exceptions import BaseError

from chunkwright.errors import Error, FileError, OptionError
from chunkwright.storage.remote.settings import Settings
from chunkwright.system import errands, signals

_Result = TypeVar("_Result")

Kind = Literal["brief", "long", "botocore"]
"""A client: obstore's for prompt answers, obstore's for large writes, or botocore's."""

_UNREACHABLE_SECONDS = 30
_LONGEST_PAUSE_SECONDS = 10
_SILENCE_SECONDS = 30

PUBLIC = "for a public bucket, pass --no-sign-request or storage_options={'anonymous': True}"
THROTTLED = re.compile(
    r"(?:<Code>|code: )(?:SlowDown\w*|RequestTimeout\w*|InternalError|ServiceUnavailable"
    r"|Throttling\w*|RequestLimitExceeded|OperationAborted|IncompleteBody|ServerBusy|429)"
)
DENIED = re.compile(
    r"status code: 40[13]|(?:<Code>|code: )(?:AccessDenied|\w+Token)"
    r"|PermissionDeniedError|UnauthenticatedError"
)
CUT_SHORT = re.compile(r"response body|reply was cut short|IncompleteRead")
_BUSY_STATUS = re.compile(r"status code: (?:408|50[0234])|kind: Timeout|ReadTimeoutError")
_UNREACHABLE = re.compile(r"HTTP error: |Connection\w*Error|ConnectTimeoutError")


class Connection(ABC):
    """The way to one bucket or web server, which any threads may share."""

    reads_suffixes = True
    """A range may be counted from the end of an object."""
    _busy_seconds = 600
    _errors: tuple[type[Exception], ...] = (BaseError, OSError)

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._max_attempts = 1 if "retry_config" in settings.extras else None
        self._clients: dict[Kind, tuple[object, Any]] = {}
        self._lock = threading.Lock()
        self._answers = False
        """Only a server that has answered is waited for, so that a wrong address fails soon."""

    def request(self, verb: str, place: str, send: Callable[[Any], _Result], kind: Kind) -> _Result:
        """Call `send` with a client until it succeeds, or there is no point in going on."""
        began, tried = time.monotonic(), set[str]()
        for attempt in itertools.count(1):
            state = self._state()
            try:
                result = send(self._client(kind, state))
            except Error:
                raise
            except self._errors as error:
                text = self._text(error)
            else:
                self._answers = True
                return result
            if self._adapts(text, state, tried):
                continue
            # Within libhdf5, Ctrl-C waits for us, and must not wait for a busy server too.
            if verb == "read" and signals.deferred.interrupted:
                break
            if not self._worth_repeating(text, attempt, time.monotonic() - began):
                break
            longest = min(0.1 * 2 ** min(attempt, 10), _LONGEST_PAUSE_SECONDS)
            errands.pause(longest * random.uniform(0.5, 1))
        raise self._failure(text, verb, place, state)

    @abstractmethod
    def _connect(self, kind: Kind, state: Any) -> Any:
        """A new client."""

    @abstractmethod
    def _failure(self, text: str, verb: str, place: str, state: Any) -> FileError:
        """Our error for the last refusal."""

    def _state(self) -> Any:
        """Whatever a client is made from that may change during a job."""
        return None

    def _adapts(self, refusal: str, state: Any, tried: set[str]) -> bool:
        """Learn from a refusal, and say whether the request now has a better chance."""
        return False

    def _text(self, error: Exception) -> str:
        return f"{error}\n{type(error).__name__}"

    def _summary(self, text: str) -> str:
        """The server's own sentence if it sent one, without secrets or obstore's debugging dump."""
        for secret in self.settings.secrets():
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text) if secret else text
        if said := re.search(r"<Message>([^<\n]*)", text):
            text = said[1]
        elif said := re.search(r"status code: (\d{3}[\w ]*)", text):
            text = f"the server answered {said[1]}"
        # obstore quotes the request's URL, whose query may be a signature.
        text = re.sub(r"Error performing \w+ \S+ in .*? - ", "", text.partition("\n")[0])
        text = re.sub(r"(?<=://)[^\s/]*@|\?\S+", "", text)
        return re.sub(r"^Generic \w+ error: ", "", text).rstrip(". ")

    def _store(
        self, store_type: Any, place: str, kind: Kind, endpoint: str | None, config: dict[str, Any]
    ) -> Any:
        """An obstore store, with the user's settings over ours."""
        client: dict[str, Any] = {"connect_timeout": "10s", "timeout": "10m"}
        client["pool_max_idle_per_host"] = "128"  # Or a burst's sockets would all stay open.
        if endpoint:
            if not re.fullmatch(r"(?i)https?://[^\s/]+(?:/.*)?", endpoint):
                raise OptionError(
                    f"the endpoint {self._summary(endpoint)!r} is no URL. Write https://HOST."
                )
            client["allow_http"] = endpoint.lower().startswith("http://")
        if kind == "brief":
            client["read_timeout"] = timedelta(seconds=_SILENCE_SECONDS)
        # obstore's own retries repeat one part of a large value, where ours repeat all of it.
        retries = {
            "max_retries": 0 if self._max_attempts else 4,
            "retry_timeout": timedelta(seconds=10),
            "backoff": {"max_backoff": timedelta(seconds=0.25)},
        }
        arguments = {"retry_config": retries, **self.settings.extras, **config}
        try:
            return store_type(place, client_options=client | self.settings.client, **arguments)
        except (BaseError, TypeError, ValueError) as error:
            raise OptionError(
                f"the storage settings are not valid: {self._summary(str(error))}. Check "
                "storage_options and the environment's variables."
            ) from None

    def _worth_repeating(self, text: str, attempt: int, seconds: float) -> bool:
        throttled, cut = THROTTLED.search(text), CUT_SHORT.search(text)
        busy = throttled or _BUSY_STATUS.search(text)
        if not (busy or cut or _UNREACHABLE.search(text)):
            return False
        if self._max_attempts is not None:
            return attempt < self._max_attempts
        if not (throttled or self._answers):
            return attempt < 3 and bool(cut or "status code: 503" in text)
        # A single attempt that timed out can use up all the time.
        if attempt < 3 or seconds < (self._busy_seconds if busy else _UNREACHABLE_SECONDS):
            return True
        self._answers = False
        return False

    def _client(self, kind: Kind, state: Any) -> Any:
        with self._lock:
            made_for, client = self._clients.get(kind, (None, None))
            if client is None or made_for != state:
                client = self._connect(kind, state)
                self._clients[kind] = state, client
            return client
