"""Logins reach their server, and nothing else: no message, repr, report or file."""

import base64
import pickle
import traceback
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import chunkwright as cw
from chunkwright.cli.main import main
from chunkwright.errors import OptionError
from chunkwright.storage.locations import location_of
from chunkwright.storage.remote.bucket import Bucket

SECRET = "dummysecret0"
KEY = base64.b64encode(SECRET.encode()).decode()
BASIC = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
ONCE = {"retry_config": {"max_retries": 0}}


@pytest.fixture(params=["query", "password", "header"])
def guarded(request, web, maps):
    """A URL and options, without whose secret the server refuses."""
    web.fault = lambda r: (
        not (r.query == f"sig={SECRET}%2B" or r.headers["Authorization"] in (BASIC, SECRET))
        and r.reply(401)
    )
    url = web.url("maps.nc")
    return {
        "query": (f"{url}?sig={SECRET}%2B", {}),
        "password": (url.replace("://", f"://me:{SECRET}@"), {}),
        "header": (url, {"headers": {"Authorization": SECRET}}),
    }[request.param]


def assert_secret_is_absent(*things):
    text = " ".join(f"{thing} {thing!r}" for thing in things)
    assert not [each for each in (SECRET, KEY, BASIC) if each in text], text


@pytest.mark.slow
def test_jobs_keep_the_secret(guarded, maps, tmp_path):
    url, options = guarded
    given = {"storage_options": options}
    with cw.open(url, **given) as file, cw.combine([url], concat="time", **given) as cube:
        assert np.array_equal(pickle.loads(pickle.dumps(cube["a"]))[30], maps[30])
        assert_secret_is_absent(file, file["a"], cube, cube["a"])
    with xr.open_dataset(url, engine="chunkwright", **given) as dataset:
        assert_secret_is_absent(dataset, dataset.encoding, dataset["a"].load().encoding)
    (copies := tmp_path / "copies").mkdir()
    reports = [
        cw.plan(url, reads=[{"time": -1}], **given),
        cw.verify(url, url, **given),
        cw.rechunk(url, copies / "a.nc", isel={"time": 0}, **given),
        cw.rechunk(url, copies / "a.zarr", resume=True, **given),
        cw.rechunk(url, into=copies / "batch", **given),
    ]
    assert reports[-1]
    assert_secret_is_absent(*reports, *(report.to_dict() for report in reports))
    files = [path for path in copies.rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


def test_commands_keep_the_secret(guarded, capsys):
    url, options = guarded
    flags = ["--storage-option", f"headers.Authorization={SECRET}"] if options else []
    for words in ["inspect"], ["inspect", "--vars=a", "--json"], ["plan", "--read=time"]:
        assert main([words[0], url, *words[1:], *flags]) == 0
    assert main(["verify", url.replace("maps", "absent"), *flags]) == 1
    with pytest.raises(SystemExit):
        main(["recover", "a.nc", url, "--storage-options", f"key={SECRET}"])
    with pytest.raises(SystemExit):
        main([url])
    assert_secret_is_absent(*capsys.readouterr())


@pytest.mark.parametrize("status", [400, 403, 404, 500, None])
def test_failures_keep_the_secret(guarded, web, status):
    url, options = guarded
    web.fault = lambda r: r.reply(status, str(r.headers).encode()) if status else r.reply(1)
    with pytest.raises(cw.Error) as caught:
        cw.open(url, storage_options=options | ONCE)
    assert_secret_is_absent(*traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "url",
    [
        f"s3://me:{SECRET}@bucket/a.nc",
        f"ftp://me:{SECRET}@127.0.0.1/a.nc",
        f"http://me:{SECRET}/x@127.0.0.1:1/a.nc",
        Path(f"http://127.0.0.1:1/a.nc?signature={SECRET}"),
        f"me:{SECRET}@127.0.0.1:1/a.nc",
        f"https//me:{SECRET}@127.0.0.1:1/a.nc",
        f"127.0.0.1:1/a.nc?signature={SECRET}",
        f"'http://me:{SECRET}@127.0.0.1:1/a.nc'",
    ],
)
def test_a_url_that_is_refused_is_not_quoted(url):
    with pytest.raises(cw.Error) as caught:
        cw.open(url)
    assert_secret_is_absent(caught.value)


def test_a_path_may_look_like_a_login(maps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run:1@300K").mkdir()
    cw.rechunk("maps.nc", "run:1@300K/12:00@noon.nc")
    cw.rechunk("run:*@300K/*.nc", "12:00@noon.nc")
    assert cw.verify("maps.nc", "12:00@noon.nc")


def service(scheme, web):
    """Options that lead a cloud's client to the web server, where the bucket is a folder."""
    logins = {
        "s3": {"key": "dummy", "secret": SECRET},
        "gs": {"token": SECRET},
        "az": {"account_name": "dummy", "account_key": KEY},
    }
    return {"endpoint": web.url().rstrip("/"), **logins[scheme], **ONCE}


@pytest.fixture
def in_bucket(maps, tmp_path):
    (tmp_path / "bucket").mkdir()
    (tmp_path / "maps.nc").rename(tmp_path / "bucket" / "maps.nc")


@pytest.mark.parametrize("anonymous", [False, True])
@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_each_cloud_signs_unless_told_not_to(web, maps, in_bucket, scheme, anonymous):
    logins, options = [], service(scheme, web) | {"anonymous": anonymous}
    web.fault = lambda request: logins.append(bool(request.headers["Authorization"]))
    with cw.open(f"{scheme}://bucket/maps.nc", storage_options=options) as file:
        assert np.array_equal(file["a"][30], maps[30])
        web.fault = lambda r: r.reply(403, str(r.headers).encode())
        with pytest.raises(cw.errors.PermissionDeniedError) as caught:
            file["a"][35]
    assert set(logins) == {not anonymous}
    assert_secret_is_absent(*traceback.format_exception(caught.value))


def test_the_longest_prefix_decides(web, maps):
    seen = set()
    web.fault = lambda request: seen.add(request.headers["X-Who"])
    options = {
        "headers": {"X-Who": "all"},
        web.url(): {"headers": {"X-Who": "server"}},
        web.url("maps"): {"headers": {"X-Who": "another folder"}},
        "s3": {"region": "nowhere"},
    }
    cw.open(web.url("maps.nc"), storage_options=options).close()
    assert seen == {"server"}


def test_a_misspelt_option_is_refused(web):
    with pytest.raises(OptionError, match=r"no storage option 'header'.*'headers'"):
        cw.open(web.url("maps.nc"), storage_options={"header": {}})
    with pytest.raises(OptionError, match="part of a login"):
        cw.open("s3://bucket/a.nc", storage_options={"key": "dummy", "endpoint": web.url()})


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_an_anonymous_write_uses_no_login(web, scheme):
    """Google's client would look for one all the same, beginning with the token given here."""
    logins = []

    def refuse(request):
        logins.append(request.headers.get("Authorization", "").removeprefix("Bearer").strip())
        return request.reply(403, b"", {"Content-Length": None})

    web.fault = refuse
    place = location_of(f"{scheme}://bucket/a", service(scheme, web) | {"anonymous": True})
    with pytest.raises(cw.errors.PermissionDeniedError):
        Bucket(place).put("key", [b""])
    assert logins == [""]
