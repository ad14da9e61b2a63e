"""The usual AWS settings. botocore finds the keys, so that every source of them works."""

import functools
import os
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ConfigParseError, ProfileNotFound
from botocore.session import Session

from chunkwright.errors import OptionError, PermissionDeniedError
from chunkwright.model.messages import suggestion

_KEY_SECONDS = 2
"""Near their expiry botocore renews keys each time that it is asked, so it is asked rarely."""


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
