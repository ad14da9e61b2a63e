"""Where keys and endpoints come from. Every service that is asked is on loopback."""

import hashlib
import json
import os
from datetime import UTC, datetime, timedelta

import pytest
from support.buckets import VALUES, stock_values, upload

import chunkwright as cw
from chunkwright.errors import OptionError, PermissionDeniedError
from chunkwright.storage.remote.aws import current_settings
from chunkwright.storage.remote.settings import Settings


@pytest.fixture
def keys(s3, monkeypatch):
    """The server's keys, which the environment then lacks."""
    names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
    found = [os.environ[name] for name in names]
    for name in names:
        monkeypatch.delenv(name)
    return found


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return (tmp_path / "config").write_text


def soon(minutes):
    return datetime.now(UTC) + timedelta(minutes=minutes)


def test_keys_from_a_program_are_renewed_during_a_job(s3, proxy, keys, config, tmp_path):
    def issue(key):
        fields = {"AccessKeyId": key, "SecretAccessKey": keys[1], "Expiration": soon(5).isoformat()}
        (tmp_path / "keys").write_text(json.dumps({"Version": 1, **fields}))

    def expire(request):
        if "Credential=old/" in request.headers["Authorization"]:
            issue(keys[0])
            return request.refuse(400, "ExpiredToken")
        return False

    issue("old")
    config(f"[default]\ncredential_process = cat {tmp_path / 'keys'}\n")
    proxy.fault = expire
    upload(s3.url)
    assert stock_values(s3) == VALUES.tolist()


def test_a_role_is_assumed(s3, proxy, keys, config):
    def grant(request):
        fields = {"AccessKeyId": keys[0], "SecretAccessKey": keys[1], "SessionToken": ""}
        fields["Expiration"] = soon(60).isoformat()
        body = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        for name in "Credentials", "AssumeRoleResult", "AssumeRoleResponse":
            body = f"<{name}>{body}</{name}>"
        return b"Action=AssumeRole" in request.body and request.reply(200, body.encode())

    config(
        "[default]\nrole_arn = arn:aws:iam::000000000000:role/writer\nsource_profile = weak\n"
        "[profile weak]\naws_access_key_id = weak\naws_secret_access_key = weak\n"
    )
    proxy.fault = grant
    upload(s3.url)
    assert stock_values(s3) == VALUES.tolist()


@pytest.mark.parametrize("signed_in", [True, False])
def test_a_sign_on_gives_keys(s3, proxy, keys, config, tmp_path, monkeypatch, signed_in):
    start = os.environ["AWS_ENDPOINT_URL"]
    config(
        f"[default]\nsso_start_url = {start}\nsso_region = us-east-1\n"
        "sso_account_id = 000000000000\nsso_role_name = writer\n"
    )
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(tmp_path))
    if signed_in:
        token = {"accessToken": "dummy", "expiresAt": soon(60).isoformat()}
        (tmp_path / f"{hashlib.sha1(start.encode()).hexdigest()}.json").write_text(
            json.dumps(token)
        )
    granted = {"accessKeyId": keys[0], "secretAccessKey": keys[1], "sessionToken": ""}
    body = json.dumps({"roleCredentials": granted | {"expiration": soon(60).timestamp() * 1000}})
    proxy.fault = lambda r: "/federation/" in r.path and r.reply(200, body.encode())
    if signed_in:
        upload(s3.url)
        assert stock_values(s3) == VALUES.tolist()
    else:
        with pytest.raises(PermissionDeniedError, match="sign in again"):
            upload(s3.url)


@pytest.mark.parametrize(
    "text", ["endpoint_url = {}", "services = lab\n[services lab]\ns3 =\n  endpoint_url = {}"]
)
def test_the_endpoint_comes_from_the_settings_file(s3, config, monkeypatch, text):
    config(f"[default]\n{text.format(s3.endpoint)}\n")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # First, so that a fault here cannot send a request to Amazon.
    assert current_settings(Settings()).endpoint == s3.endpoint
    upload(s3.url)
    assert stock_values(s3) == VALUES.tolist()


@pytest.mark.parametrize("variable", ["AWS_NO_SIGN_REQUEST", None])
def test_requests_go_unsigned_if_asked_or_without_keys(s3, proxy, monkeypatch, request, variable):
    if variable:
        monkeypatch.setenv(variable, "true")
    else:
        request.getfixturevalue("keys")
    signatures = []
    proxy.fault = lambda request: signatures.append(request.headers["Authorization"])
    with pytest.raises(PermissionDeniedError, match="had no keys"):
        cw.open(s3.url)
    assert set(signatures) == {None}


def test_a_broken_settings_file_is_named_but_not_quoted(s3, config):
    config("hunter2\n")
    with pytest.raises(OptionError, match="not a valid AWS settings file") as caught:
        cw.open(s3.url)
    assert "hunter2" not in str(caught.value)


def test_the_default_profile_needs_no_file(s3, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "default")
    upload(s3.url)
    assert stock_values(s3) == VALUES.tolist()
