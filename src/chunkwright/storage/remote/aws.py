"""The connection to an S3 bucket: its region, its keys, and what a refusal means.

The settings are AWS's usual ones, under `storage_options`. botocore finds the keys, so that every
source of them works.
"""

import functools
import os
import re
import threading
import time
import urllib.request
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from typing import Any, TypeAlias
from urllib.error import HTTPError

from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ConfigParseError, ProfileNotFound
from botocore.session import Session
from obstore.store import S3Store

from chunkwright.errors import FileError, MissingFileError, OptionError, PermissionDeniedError
from chunkwright.model.messages import suggestion
from chunkwright.storage.remote.requests import DENIED, PUBLIC, THROTTLED, Connection, Kind
from chunkwright.storage.remote.settings import Settings, is_true

_KEY_SECONDS = 2
"""Near their expiry botocore renews keys each time that it is asked, so it is asked rarely."""

_KEY_NAMES = "access_key_id", "secret_access_key", "session_token"
_OWN_NAMES = *_KEY_NAMES, "endpoint", "profile", "region", "skip_signature"
"""The storage options that stand in for one of AWS's settings. obstore takes the others."""

_WRONG_REGION = re.compile(
    r"BareRedirect|<Code>(?:AuthorizationHeaderMalformed|PermanentRedirect|IllegalLocation)"
)
_WRONG_KEYS = re.compile(r"<Code>(?:InvalidAccessKeyId|SignatureDoesNotMatch|\w+Token)")

_State: TypeAlias = tuple[dict[str, Any], str]
"""Keys and a region."""


class AwsSettings:
    """The environment's variables and files, with the `given` storage options over them."""

    def __init__(self, given: dict[str, Any]) -> None:
        # botocore would look for a profile of either name, and fail if there are no files.
        name = given.get("profile", os.environ.get("AWS_PROFILE"))
        self._session = Session({"profile": (None,) * 4} if name in ("", "default") else None)
        if given.get("profile") not in (None, "", "default"):
            self._session.set_config_variable("profile", name)
        self._lock = threading.Lock()
        self._keys: dict[str, Any] = {}
        self._keys_until = 0.0
        self.max_attempts = _max_attempts()
        has_keys = bool(given.keys() & _KEY_NAMES)
        if has_keys:
            if not all(given.get(name) for name in _KEY_NAMES[:2]):
                raise OptionError(
                    "storage_options has only part of a login. Give both access_key_id and "
                    "secret_access_key."
                )
            self._session.set_credentials(*map(given.get, _KEY_NAMES))
        unsigned = not has_keys and _variable("AWS_NO_SIGN_REQUEST", "AWS_SKIP_SIGNATURE")
        self.signs = not is_true(given.get("skip_signature", unsigned))
        with self._reading():
            profile = self._session.get_scoped_config()
            region = _variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region")
            self.region: str = given.get("region") or region or "us-east-1"
            self._session.set_config_variable("region", self.region)
            endpoint = given.get("endpoint") or _variable(
                "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
            )
            if endpoint is None and profile.keys() & {"endpoint_url", "services"}:
                client = self._session.create_client(
                    "s3", config=Config(signature_version=UNSIGNED)
                )
                endpoint = client.meta.endpoint_url
                # Amazon's own address depends on the bucket's region, which is not known yet.
                if "endpoint_url" not in profile and endpoint.endswith(".amazonaws.com"):
                    endpoint = None
            self.endpoint = endpoint and endpoint.rstrip("/")

    def keys(self, *, fresh: bool = False) -> dict[str, Any]:
        """The keys of the moment in obstore's terms, or none if requests go unsigned."""
        with self._lock, self._reading():
            if self.signs and (fresh or time.monotonic() > self._keys_until):
                # To search in vain takes seconds, so only a refusal leads to a second search.
                self._keys_until = float("inf")
                try:
                    if credentials := self._session.get_credentials():
                        found = zip(_KEY_NAMES, credentials.get_frozen_credentials(), strict=False)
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
            signature_version=None if self.signs else UNSIGNED,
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
            origin = "AWS_PROFILE" if name == os.environ.get("AWS_PROFILE") else "storage_options"
            raise OptionError(
                f"{origin} names {name!r}, but no AWS settings file has that profile. "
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


def current_settings(options: Settings) -> AwsSettings:
    """Shared by all stores of a process, until a variable or a settings file changes."""
    state: list[Hashable] = [item for item in os.environ.items() if item[0].startswith("AWS_")]
    for path in (
        _variable("AWS_CONFIG_FILE") or "~/.aws/config",
        _variable("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials",
    ):
        with suppress(OSError):
            if os.path.isfile(path := os.path.expanduser(path)):
                state.append((path, os.stat(path).st_mtime_ns))
    given = tuple((name, options.store[name]) for name in _OWN_NAMES if name in options.store)
    return _settings_for(frozenset(state), given)


@functools.lru_cache(maxsize=8)
def _settings_for(state: Hashable, given: tuple[tuple[str, Any], ...]) -> AwsSettings:
    return AwsSettings(dict(given))


def _max_attempts() -> int | None:
    if (text := _variable("AWS_MAX_ATTEMPTS")) is None:
        return None
    if not text.isdecimal() or int(text) < 1:
        raise OptionError(f"AWS_MAX_ATTEMPTS is {text!r}. Set it to a whole number from 1 up.")
    return int(text)


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


class S3Connection(Connection):
    _errors = (*Connection._errors, BotoCoreError, ClientError)

    def __init__(self, settings: Settings, bucket: str, aws: AwsSettings) -> None:
        super().__init__(settings)
        self._aws, self._bucket, self._region = aws, bucket, aws.region
        self._max_attempts = self._max_attempts or aws.max_attempts
        self._has_provider = "credential_provider" in settings.extras

    def _state(self) -> _State:
        return {} if self._has_provider else self._aws.keys(), self._region

    def _connect(self, kind: Kind, state: _State) -> Any:
        keys, region = state
        if kind == "botocore":
            return self._aws.client(region)
        config = {k: v for k, v in self.settings.store.items() if k not in _OWN_NAMES}
        config |= keys | {"region": region, "skip_signature": not (keys or self._has_provider)}
        if endpoint := self._aws.endpoint:
            config["endpoint"] = endpoint
        return self._store(S3Store, self._bucket, kind, endpoint, config)

    def _adapts(self, refusal: str, state: _State, tried: set[str]) -> bool:
        keys, region = state
        if "region" not in tried and _WRONG_REGION.search(refusal):
            tried.add("region")
            self._region = self._find_region(refusal) or self._region
            if self._region != region:
                return True
        if "keys" in tried or self._has_provider or not DENIED.search(refusal):
            return False
        tried.add("keys")
        return self._aws.keys(fresh=True) != keys

    def _find_region(self, refusal: str) -> str | None:
        """S3 tells anyone where a bucket is, in a header that obstore does not pass on."""
        if said := re.search(r"<Region>([\w-]+)</Region>", refusal):
            return said[1]
        endpoint = self._aws.endpoint or f"https://s3.{self._region}.amazonaws.com"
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

    def _text(self, error: Exception) -> str:
        """Either library's error in the form of obstore's, which quotes the server."""
        if isinstance(error, ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            fields = error.response.get("Error", {}).items()
            return f"status code: {status} " + "".join(f"<{k}>{v}</{k}>" for k, v in fields)
        return super()._text(error)

    def _failure(self, text: str, verb: str, place: str, state: _State) -> FileError:
        action = f"cannot {verb} {place!r}"
        said = f"{action}: {self._summary(text)}."
        if "NoSuchBucket" in text:
            return MissingFileError(f"{action}: there is no such bucket. Check its name.")
        if re.search("InvalidObjectState|ObjectNotInActiveTier", text):
            return FileError(
                f"{action}: the object is archived, in a storage class such as Glacier. Restore it "
                "(aws s3api restore-object), and try again."
            )
        if DENIED.search(text):
            if not (state[0] or self._has_provider):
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
                f"{said} Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE; "
                f"{PUBLIC}, or set AWS_NO_SIGN_REQUEST=true."
            )
        if _WRONG_REGION.search(text):
            return FileError(f"{said} The bucket is in another region. Check AWS_ENDPOINT_URL.")
        if THROTTLED.search(text):
            return FileError(
                f"{said} The server stayed busy. Try later; --resume keeps finished work."
            )
        return FileError(f"{said} Check the network, keys, AWS_ENDPOINT_URL and AWS_REGION.")
