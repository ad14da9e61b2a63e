"""Our detector under a real RunEngine, read back through a real Tiled server on loopback."""

import itertools
import json
import os
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
from support.examples import example_output
from support.logs import KINDS, uneven

import chunkwright as cw
from chunkwright.integrations.bluesky import Detector, LogStream, read_run

pytest.importorskip("bluesky_tiled_plugins")

import event_model
import stamina
from bluesky import RunEngine, plan_stubs, plans, preprocessors
from bluesky.utils import FailedStatus
from bluesky_tiled_plugins import TiledWriter
from tiled.client import from_uri
from tiled.server import SimpleTiledServer

from chunkwright.integrations.bluesky.detector import Status

# The server and its database warn about their own affairs.
pytestmark = pytest.mark.filterwarnings("ignore", "error::chunkwright.errors.ChunkwrightWarning")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, stamina.set_testing(True, attempts=1):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        home = tmp_path_factory.mktemp("tiled")
        patch.setenv("TILED_CACHE_DIR", str(home / "cache"))
        with SimpleTiledServer(home, readable_storage=[tmp_path_factory.getbasetemp()]) as server:
            assert server.uri.startswith("http://127.0.0.1:")
            client = from_uri(server.uri)
            yield client
            client.context.close()


@pytest.fixture
def run(client):
    """Run a plan. Tiled and `read_run` must agree on its data, which this gives back."""
    engine = RunEngine(context_managers=[])

    def run(plan):
        documents = []
        (uid,) = engine(plan, [TiledWriter(client), lambda *pair: documents.append(pair)])
        for name, document in json.loads(json.dumps(documents)):
            event_model.schema_validators[event_model.DocumentNames(name)].validate(document)
        return agreed(client[uid], documents)

    return run


def agreed(served, documents):
    found = {key: array[...] for key, array in read_run(documents)["primary"].items()}
    for key, values in found.items():
        np.testing.assert_array_equal(served["primary"][key].read(), values, strict=True)
    return found


class Motor:
    name, parent, position = "motor", None, 0.0

    def set(self, position):
        self.position = float(position)
        return Status()

    def read(self):
        return {"motor": {"value": self.position, "timestamp": time.time()}}

    def describe(self):
        return {"motor": {"source": "test", "dtype": "number", "shape": [], "dtype_numpy": "<f8"}}


def pictures(count):
    return np.arange(count * 30 * 40, dtype="u2").reshape(count, 30, 40)


@pytest.mark.parametrize("per_event", [1, 3])
@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("format", ["hdf5", "zarr"])
def test_count_and_fly(run, tmp_path, format, compression, per_event):
    expected = pictures(12 * per_event)
    frames = ({"image": each, "sum": each.sum(), "odd": bool(each[0, 0] % 7)} for each in expected)
    options = {"format": format, "compression": compression, "frames_per_event": per_event}
    detector = Detector("det", frames, tmp_path / "beam time", **options)
    counted = run(plans.count([detector], num=4))
    flown = run(plans.fly([detector], stream_name="primary"))
    expected = expected if per_event == 1 else expected.reshape(12, per_event, 30, 40)
    for found, part in ((counted, expected[:4]), (flown, expected[4:])):
        np.testing.assert_array_equal(found["det-image"], part, strict=True)
        np.testing.assert_array_equal(found["det-sum"], part.sum(axis=(-2, -1)), strict=True)


@pytest.mark.parametrize("predeclared", ["", "1"])
def test_a_scan_takes_each_frame_where_the_motor_is(run, tmp_path, monkeypatch, predeclared):
    monkeypatch.setenv("BLUESKY_PREDECLARE", predeclared)
    motor = Motor()
    camera = Detector("camera", lambda: np.full((4, 6), motor.position), tmp_path)
    diode = Detector("diode", lambda: motor.position * 2, tmp_path, dtypes="f4")
    found = run(plans.scan([camera, diode], motor, 1, 3, 5))
    assert found["motor"].tolist() == found["camera"][:, 3, 5].tolist() == [1, 1.5, 2, 2.5, 3]
    np.testing.assert_array_equal(found["diode"], np.arange(2, 7, dtype="f4"), strict=True)


def test_two_detectors_fly_together_and_are_collected_on_the_way(run, tmp_path):
    def slowly(seconds):
        for number in itertools.count():
            time.sleep(seconds)
            yield number

    flyers = [
        Detector(n, slowly(s), tmp_path, commit_seconds=0.02)
        for n, s in (("a", 0.002), ("b", 0.005))
    ]

    @preprocessors.stage_decorator(flyers)
    @preprocessors.run_decorator()
    def plan():
        for flyer in flyers:
            yield from plan_stubs.prepare(flyer, 40, wait=True)
        yield from plan_stubs.declare_stream(*flyers, name="primary", collect=True)
        for _ in range(2):
            yield from plan_stubs.kickoff_all(*flyers, wait=True)
            yield from plan_stubs.collect_while_completing(flyers, flyers, 0.03, "primary")

    found = run(plan())
    assert found["a"].tolist() == found["b"].tolist() == list(range(80))


@pytest.mark.parametrize(("chunks", "shape"), [(4, (4, 30, 40)), ({"a": (2, 15, -1)}, (2, 15, 40))])
def test_chosen_chunks_are_announced(run, tmp_path, chunks, shape):
    detector = Detector("det", ({"a": each} for each in pictures(6)), tmp_path, chunks=chunks)
    resources = []

    def note(name, document):
        if name == "stream_resource":
            resources.append(document["parameters"])

    found = run(preprocessors.subs_wrapper(plans.count([detector], num=6), note))
    assert np.array_equal(found["det-a"], pictures(6))
    assert tuple(resources[0]["chunk_shape"]) == cw.read_log(detector.path)["det-a"].chunks == shape


def test_compressed_frames_are_served(run, tmp_path):
    frames = (cw.CompressedFrame(zlib.compress(a), a.shape, a.dtype, "gzip") for a in pictures(3))
    found = run(plans.fly([Detector("det", frames, tmp_path)], stream_name="primary"))
    assert np.array_equal(found["det"], pictures(3))


def test_an_unstaged_detector_still_works(run, tmp_path):
    detector = Detector("det", pictures(3), tmp_path)

    @preprocessors.run_decorator()
    def plan():
        for _ in range(3):
            yield from plan_stubs.trigger_and_read([detector])

    assert np.array_equal(run(plan())["det"], pictures(3))


def test_a_failing_source_fails_the_plan_and_keeps_its_frames(run, tmp_path):
    detector = Detector("det", pictures(2), tmp_path)
    with pytest.raises(FailedStatus, match="run out"):
        run(plans.count([detector], num=3))
    with cw.Log(detector.path) as log:
        assert len(log) == 2


def test_a_later_run_in_the_same_log(client, tmp_path):
    with cw.Log(tmp_path / "a.h5") as log:
        log.extend({"image": pictures(9)})
        stream = LogStream(log, start=4)
    composed = event_model.compose_run()
    descriptor = composed.compose_descriptor("primary", stream.data_keys()).descriptor_doc
    documents = [("start", composed.start_doc), ("descriptor", descriptor)]
    documents += [*stream.documents(descriptor=descriptor), ("stop", composed.compose_stop())]
    writer = TiledWriter(client)
    for pair in documents:
        writer(*pair)
    found = agreed(client[composed.start_doc["uid"]], documents)
    assert np.array_equal(found["image"], pictures(9)[4:])


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_a_live_log_is_served_through_truncations_and_new_columns(client, tmp_path, name):
    images, writer = pictures(12), TiledWriter(client, batch_size=1)
    with cw.Log(tmp_path / name, compression="gzip", commit_frames=1, **KINDS) as log:
        log.append(uneven(0) | {"image": images[0]})
        stream, composed = LogStream(log, keys=["image"]), event_model.compose_run()
        descriptor = composed.compose_descriptor("primary", stream.data_keys()).descriptor_doc
        writer("start", composed.start_doc)
        writer("descriptor", descriptor)
        for stop in (4, 8, 12):
            log.extend(uneven(n) | {"image": images[n]} for n in range(len(log), stop))
            log.append(uneven(stop) | {"image": images[0]})
            log.truncate(stop)
            log.file["log/image"].attrs["checked"] = stop
            log.commit()
            for pair in stream.documents(descriptor=descriptor):
                writer(*pair)
            served = client[composed.start_doc["uid"]]["primary"].base["image"]
            assert np.array_equal(served.read(), images[:stop])


def test_the_example(tmp_path):
    assert "(5, 240, 320)" in example_output("bluesky_detector.py", tmp_path)


WRITER = """
import itertools, os, sys, time
import numpy as np
from bluesky import RunEngine, plans
from bluesky_tiled_plugins import TiledWriter
from tiled.client import from_uri
from chunkwright.integrations.bluesky import Detector

def frames():
    for number in itertools.count(1):
        time.sleep(0.015)
        yield {"image": np.full((16, 20), number, "u4"), "number": number}

uri, folder, format, compression = sys.argv[1:]
options = {"format": format, "compression": compression, "commit_seconds": 0}
detector = Detector("det", frames(), folder, **options)
engine = RunEngine(context_managers=[])
engine.subscribe(TiledWriter(from_uri(uri), batch_size=1))
engine.subscribe(lambda _, start: print(start["uid"], flush=True), "start")
engine(plans.fly([detector], collect_flush_period=0.5, stream_name="primary"))
"""


@pytest.mark.parametrize(
    ("format", "compression", "reads"),
    [("hdf5", "none", 1000), ("hdf5", "gzip", 1000), ("zarr", "zstd", 200)],
)
def test_no_wrong_row_while_another_process_appends(client, tmp_path, format, compression, reads):
    """The writer commits each frame, and the client does not retry: a failed read fails this."""
    uri = f"{client.context.api_uri}?api_key={client.context.api_key}"
    command = [sys.executable, "-W", "ignore", "-c", WRITER, uri, tmp_path, format, compression]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
        try:
            stream, lengths = _awaited(client, writer.stdout.readline().strip()), set()
            while (reads := reads - 20) >= 0 or len(lengths) <= 5:
                assert writer.poll() is None
                for key in ("det-image", "det-number"):
                    array = stream[key]
                    lengths.add(length := array.shape[0])
                    for row in range(length - 10, length):
                        assert np.all(array[row] == row + 1)
        finally:
            writer.kill()
    with cw.read_log(next(Path(tmp_path).glob("det-*[5r]"))) as log:
        assert log.frames >= max(lengths)
        assert np.array_equal(log["det-image"][:, 3, 3], np.arange(log.frames) + 1)


def _awaited(client, uid):
    deadline = time.monotonic() + 600
    while time.monotonic() < deadline:
        try:
            stream = client[uid]["primary"].base
            if min(stream[key].shape[0] for key in ("det-image", "det-number")) >= 10:
                return stream
        except KeyError:
            pass
        time.sleep(0.1)
    pytest.fail("the writer's run did not appear")
