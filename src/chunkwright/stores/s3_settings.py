"""The usual AWS settings, from the environment and from profile files, in obstore's terms."""

import configparser
import os
from typing import Any

from chunkwright.errors import OptionError
from chunkwright.messages import suggestion

_KEYS = {
    "aws_access_key_id": "access_key_id",
    "aws_secret_access_key": "secret_access_key",
    "aws_session_token": "session_token",
}
_OTHER_CREDENTIALS = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_DEFAULT_ATTEMPTS = 6


def connection_settings() -> dict[str, Any]:
    """What obstore would not find by itself. The environment wins over the profile."""
    profile = _profile()
    settings: dict[str, Any] = {}
    if endpoint := (
        _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        or profile.get("endpoint_url")
    ):
        settings["endpoint"] = endpoint.rstrip("/")
    if region := _variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region"):
        settings["region"] = region
    if _is_on("AWS_NO_SIGN_REQUEST", "AWS_SKIP_SIGNATURE"):
        settings["skip_signature"] = True
    elif not _variable("AWS_ACCESS_KEY_ID", *_OTHER_CREDENTIALS):
        settings |= _credentials(profile)
    return settings


def max_attempts() -> int:
    """How often one request is tried."""
    text = _variable("AWS_MAX_ATTEMPTS") or str(_DEFAULT_ATTEMPTS)
    if not text.isdecimal() or int(text) < 1:
        raise OptionError(f"AWS_MAX_ATTEMPTS is {text!r}. Set it to a whole number from 1 up.")
    return int(text)


def _credentials(profile: dict[str, str]) -> dict[str, Any]:
    indirect = any(name.startswith(("sso_", "role_arn", "credential_process")) for name in profile)
    if indirect:
        raise OptionError(
            "the AWS profile gets its keys from a role, a sign-on or another program, which "
            "Chunkwright does not call. Put them in the environment: "
            'eval "$(aws configure export-credentials --format env)".'
        )
    keys = {ours: profile[theirs] for theirs, ours in _KEYS.items() if theirs in profile}
    if not keys and _is_on("AWS_EC2_METADATA_DISABLED"):
        return {"skip_signature": True}
    return keys


def _profile() -> dict[str, str]:
    name = _variable("AWS_PROFILE") or "default"
    config = _sections(_variable("AWS_CONFIG_FILE") or "~/.aws/config")
    keys = _sections(_variable("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials")
    if name != "default" and name not in config | keys:
        raise OptionError(
            f"AWS_PROFILE names {name!r}, but no AWS settings file has that profile. "
            + suggestion(name, config | keys, "profiles")
        )
    return config.get(name, {}) | keys.get(name, {})


def _sections(path: str) -> dict[str, dict[str, str]]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(os.path.expanduser(path), encoding="utf-8")
    except (configparser.Error, UnicodeError):
        # The parser's own message would quote the line, which may hold a secret.
        raise OptionError(f"{path!r} is not a valid AWS settings file. Mend it.") from None
    return {name.removeprefix("profile "): dict(parser[name]) for name in parser.sections()}


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _is_on(*names: str) -> bool:
    return (_variable(*names) or "").lower() in ("1", "true", "yes", "on")
