"""Bluesky's documents, without Bluesky: event-model checks ours, and ophyd-async wrote the rest."""

import hashlib
import itertools
import json
import shutil
import threading
from pathlib import Path

import event_model
import h5py
import numpy as np
import pytest
from support.logs import columns, frame

import chunkwright as cw
from chunkwright import errors
from chunkwright.integrations.bluesky import Detector, LogStream, read_run

DATA = Path(__file__).parents[1] / "data" / "bluesky"
EXPECTED = json.loads((DATA / "expected.json").read_text())
MOVED = {"/data": DATA}


def ophyd(name):
    return [json.loads(line) for line in (DATA / f"{name}.jsonl").read_text().splitlines()]


def of_kind(documents, kind):
    return [document for name, document in documents if name == kind]


def stored(name):
    with h5py.File(DATA / f"{name}.h5") as file:
        return file["entry/data/data"][...]


def begun(data_keys):
    run = event_model.compose_run()
    descriptor = run.compose_descriptor("primary", data_keys).descriptor_doc
    return [("start", run.start_doc), ("descriptor", descriptor)], descriptor


def validated(documents):
    documents = json.loads(json.dumps(documents))
    for name, document in documents:
        event_model.schema_validators[event_model.DocumentNames(name)].validate(document)
    return documents


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_log_announces_only_what_is_committed(path, compression):
    keys = ["step", "energy", "atoms/position"]
    with cw.Log(path, commit_seconds=None, compression=compression) as log:
        stream = LogStream(log, keys=keys)
        log.extend(columns(0, 5))
        documents, descriptor = begun(stream.data_keys())
        assert stream.documents() == []
        log.commit()
        log.append(frame(5))
        documents += stream.documents(2, descriptor=descriptor)
        documents += stream.documents(99, descriptor=descriptor)
        assert len(read_run(documents)["primary"]["step"]) == stream.index == 5
    documents = validated(documents + stream.documents(descriptor=descriptor))
    found, arrays = read_run(documents)["primary"], cw.read_log(path)
    for key, resource in zip(keys, of_kind(documents, "stream_resource"), strict=True):
        assert resource["parameters"]["chunk_shape"] == list(arrays[key].chunks)
        np.testing.assert_array_equal(found[resource["data_key"]], columns(0, 6)[key], strict=True)
    assert [each["seq_nums"]["stop"] for each in of_kind(documents, "stream_datum")[::3]] == [
        3,
        6,
        7,
    ]


def test_a_later_run_in_the_same_log_has_only_its_own_frames(tmp_path):
    with cw.Log(tmp_path / "a.h5") as log:
        log.extend(columns(0, 3))
        stream = LogStream(log, keys={"atoms/box": "box"}, start=len(log))
        log.extend(columns(3, 5))
    documents, descriptor = begun(stream.data_keys())
    documents = validated(documents + stream.documents(descriptor=descriptor))
    assert read_run(documents)["primary"]["box"][:, 0].tolist() == [3, 4]


def test_a_stream_refuses_what_its_readers_would_misread(tmp_path):
    with cw.Log(tmp_path / "a.h5", commit_frames=1) as log:
        log.append({"n": 0, "text": "a"})
        with pytest.raises(errors.UnsupportedError, match="'text'"):
            LogStream(log).documents()
        stream = LogStream(log, keys=["n"])
        stream.data_keys()
        with pytest.raises(errors.DataError, match="told"):
            log.append({"n": 0.5, "text": "a"})
        log.append({"n": None, "text": "a"})
        with pytest.raises(errors.DataError, match="None"):
            stream.documents()


@pytest.mark.parametrize("name", EXPECTED)
def test_ophyd_asyncs_runs_read_as_tiled_serves_them(name):
    found = read_run(DATA / f"{name}.jsonl", remap=MOVED)["primary"]
    for key, expected in EXPECTED[name].items():
        values = found[key][...]
        assert list(values.shape) == list(found[key].shape) == expected["tiled_shape"]
        assert values.dtype == found[key].dtype == expected["dtype"]
        assert hashlib.sha256(values.tobytes()).hexdigest() == expected["sha256_c_order"]


def test_values_in_events_come_too():
    documents = ophyd("scan")
    found = read_run(documents, remap=MOVED)["primary"]
    events = of_kind(documents, "event")
    assert events[0]["data"]
    paged = [each for each in documents if each[0] != "event"]
    paged.append(("event_page", event_model.pack_event_page(*events)))
    for key in events[0]["data"]:
        assert found[key].tolist() == [event["data"][key] for event in events]
        assert read_run(paged, remap=MOVED)["primary"][key].tolist() == found[key].tolist()


def test_json_lines_from_windows(tmp_path):
    lines = [json.dumps({"name": name, "doc": document}) for name, document in ophyd("fly")]
    (tmp_path / "a.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(lines) + "\r\n \r\n").encode())
    assert len(read_run(tmp_path / "a.jsonl", remap=MOVED)["primary"]["det"]) == 7
    (tmp_path / "a.jsonl").write_text("\n".join(lines)[:-9])
    with pytest.raises(errors.FormatError, match=f"line {len(lines)}"):
        read_run(tmp_path / "a.jsonl", remap=MOVED)


@pytest.mark.parametrize(("encoding", "end"), [("utf-16", "\r\n"), ("utf-8", "\r")])
def test_other_encodings_and_line_ends(tmp_path, encoding, end):
    (tmp_path / "a.jsonl").write_bytes(end.join(map(json.dumps, ophyd("fly"))).encode(encoding))
    found = read_run(tmp_path / "a.jsonl", remap=MOVED)["primary"]["det"]
    assert np.array_equal(found[:, 0], stored("fly"))


def test_event_models_own_names_for_documents():
    documents = [(event_model.DocumentNames(name), each) for name, each in ophyd("fly")]
    assert np.array_equal(read_run(documents, remap=MOVED)["primary"]["det"][:, 0], stored("fly"))
    with pytest.raises(TypeError, match="remap"):
        read_run(documents, remap=DATA)


@pytest.mark.parametrize("folder", ["with space", "with%20space"])
def test_a_moved_folder(tmp_path, folder):
    with pytest.raises(FileNotFoundError, match="remap"):
        read_run(ophyd("fly"), remap={"/data": tmp_path})
    shutil.copytree(DATA, tmp_path / "with space")
    documents = json.loads(json.dumps(ophyd("fly")).replace("/data/fly", f"/old/{folder}/fly"))
    remap = {"/ol": "/wrong", "file://localhost/old/": tmp_path}
    assert np.array_equal(read_run(documents, remap=remap)["primary"]["det"][:, 0], stored("fly"))


def rewritten(shape=None, indices=None, **parameters):
    """The frames of the multi-frame run, (12, 12, 16) in the file, under other documents."""
    documents = ophyd("multiframe")
    data_keys = of_kind(documents, "descriptor")[0]["data_keys"]
    del data_keys["det-sum"]
    data_keys["det"]["shape"] = data_keys["det"]["shape"] if shape is None else shape
    resource = of_kind(documents, "stream_resource")[0]
    resource["parameters"] = {"dataset": "/entry/data/data", **parameters}
    if indices is not None:
        datum = of_kind(documents, "stream_datum")[0]
        documents = [each for each in documents if each[0] != "stream_datum"]
        for start, stop in indices:
            span = {"uid": str(start), "indices": {"start": start, "stop": stop}}
            documents.append(("stream_datum", datum | span))
    return read_run(documents, remap=MOVED)["primary"]["det"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        *[
            (options, lambda a: a.reshape(4, 3, 12, 16))
            for options in (
                {},
                *({"chunk_shape": each} for each in ([], 0, None, [0, 12, 16], [9] * 7)),
                {"chunk_size": 10},
                {"shape": [3.0, 12.0, 16.0], "indices": [(0.0, 4.0)]},
                {"dataset": "/gone", "path": "/entry/data/data"},
                *({"multiplier": 3, "shape": s} for s in ([12, 16], [1, 12, 16], [3, 12, 16])),
            )
        ],
        ({"multiplier": 1, "shape": [12, 16]}, lambda a: a[:4, None]),
        ({"shape": [12, 16]}, lambda a: a[:4]),
        ({"join_method": "concat"}, lambda a: a),
        ({"join_method": "concat", "shape": [12, 16]}, lambda a: a[:4].reshape(48, 16)),
        ({"indices": [(1, 2), (3, 4), (0, 1)]}, lambda a: a.reshape(4, 3, 12, 16)[[1, 3, 0]]),
        ({"shape": [1, 12, 16], "indices": [(2, 6)]}, lambda a: a[2:6, None]),
        ({"shape": [6, 16], "slice": "2:, ::-2"}, lambda a: a[2:6, ::-2]),
        ({"shape": [3, 12], "slice": "..., 5"}, lambda a: a[..., 5].reshape(4, 3, 12)),
    ],
    ids=lambda each: str(each) if isinstance(each, dict) else "",
)
def test_every_way_to_describe_frames(options, expected):
    found, expected = rewritten(**options), expected(stored("multiframe"))
    assert found.shape == expected.shape
    for key in (..., -1, np.s_[1:, -1], np.s_[::-2, ..., 3:7], [2, 0, 2], np.s_[2:2]):
        np.testing.assert_array_equal(found[key], expected[key], strict=True)


@pytest.mark.parametrize("shape", [[3, 16, 12], [3, 12, 17], [], [4, 12, 16]], ids=str)
def test_a_shape_that_disagrees_with_the_file_is_reported(shape):
    with pytest.raises(errors.DataError, match=r"'det'.*\(12, 12, 16\)"):
        rewritten(shape)


def test_faulty_documents_are_named(tmp_path):
    (tmp_path / "a.jsonl").touch()
    with pytest.raises(errors.FormatError, match="no documents"):
        read_run(tmp_path / "a.jsonl")
    with pytest.raises(errors.DataError, match="'12' for a length"):
        rewritten([3, "12", 16])
    with pytest.raises(errors.DataError, match="2 runs"):
        read_run(ophyd("fly") + ophyd("count"), remap=MOVED)
    with pytest.raises(errors.DataError, match="stream_resource"):
        read_run([each for each in ophyd("fly") if each[0] != "stream_resource"], remap=MOVED)
    with pytest.raises(errors.DataError, match="data_keys"):
        read_run([("descriptor", {"uid": "a"})])


def flown(detector):
    documents, descriptor = begun(detector.describe_collect())
    detector.kickoff().wait()
    detector.complete().wait(300)
    for name, document in detector.collect_asset_docs():
        documents.append(
            (
                name,
                document | {"descriptor": descriptor["uid"]} if "indices" in document else document,
            )
        )
    return read_run(validated(documents))["primary"]


def test_unstaging_does_not_wait_for_ever_for_a_frame(tmp_path, monkeypatch):
    monkeypatch.setattr("chunkwright.integrations.bluesky.detector._LAST_FRAME_SECONDS", 0.01)
    stuck, freed = threading.Event(), threading.Event()

    def frames():
        yield from (1, 2)
        stuck.set()
        freed.wait(300)

    detector = Detector("det", frames(), tmp_path)
    detector.stage()
    detector.kickoff()
    assert stuck.wait(300)
    detector.unstage()
    assert not detector.complete().done
    assert cw.read_log(detector.path)["det"][:].tolist() == [1, 2]
    freed.set()
    detector.complete().wait(300)


def test_a_detector_keeps_the_frame_that_it_described(tmp_path):
    buffer = np.zeros((2, 2), "u2")

    def frames():
        for number in itertools.count():
            buffer[...] = number
            yield {"det": buffer, "sum": [number * 4.0]}

    detector = Detector("det", frames(), tmp_path / "new", frames_per_event=2, events=3)
    for first in (0, 6):
        found = flown(detector)
        assert found["det"][:, :, 0, 0].ravel().tolist() == list(range(first, first + 6))
        assert found["det-sum"].shape == (3, 2)


@pytest.mark.parametrize(
    ("frames", "options", "words"),
    [
        ([0, 2.75], {}, "dtypes="),
        ([0, None], {}, "None"),
        ([[1, 2], [1, 2, 3]], {}, "shape"),
        ([{"a": 1}, {"b": 1}], {}, "det-a"),
        ([1], {"events": 2}, "run out"),
        ([1, 2, 3], {"frames_per_event": 2}, "whole events"),
    ],
)
def test_a_detector_fails_its_status_and_keeps_what_it_had(tmp_path, frames, options, words):
    detector = Detector("det", frames, tmp_path, **options)
    with pytest.raises(errors.DataError, match=words):
        flown(detector)
    assert not detector.complete().success
    assert detector.get_index() == cw.read_log(detector.path).frames == 1
