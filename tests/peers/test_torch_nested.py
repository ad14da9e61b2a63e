"""Nested items through PyTorch's DataLoader, and Hugging Face datasets as sources."""

from functools import partial

import datasets
import numpy as np
import pytest
import torch
from datasets import Array2D, Audio, ClassLabel, Features, Image, List, Value
from support.items import plain
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

import chunkwright as cw
from chunkwright.integrations.torch import collate


@pytest.mark.parametrize("cast", ["none", "to_torch_or_builtin"])
def test_collate_gives_each_batch_of_nested_items_the_same_keys(tmp_path, cast):
    items = [
        {"meta": {"id": n, "name": "a"}, "objects": [{"box": np.ones(4, "f4"), "label": 5}] * n}
        for n in (0, 0, 1, 2, 0, 1)
    ]
    for number, part in enumerate([items[:3], items[3:]]):
        cw.pack(part, tmp_path / f"{number}.h5").close()
    ds = cw.Dataset(tmp_path / "*.h5", cast=cast)
    padding = partial(collate, pad_value={"objects.label": -1})
    empty, full, mixed = DataLoader(ds, 2, collate_fn=padding, num_workers=2)
    assert plain(full["meta"]) == plain({"id": [1, 2], "name": ["a", "a"]})
    assert full["objects"]["label"].tolist() == [[5, -1], [5, 5]]
    assert mixed["objects"]["label_lengths"].tolist() == [0, 1]
    assert empty["objects"].keys() == full["objects"].keys()
    for batch, count in ((empty, 0), (full, 2), (mixed, 1)):
        boxes = batch["objects"]["box"]
        assert (boxes.shape, boxes.dtype) == ((2, count, 4), torch.float32)


def test_a_sum_with_another_kind_of_dataset_is_pytorchs(tmp_path):
    tensors = TensorDataset(torch.arange(6).reshape(3, 2))
    ds = cw.pack(tensors, tmp_path / "a.h5", num_workers=2)
    both = ds + cw.Dataset(tmp_path / "a.h5", transform=len) + tensors
    assert isinstance(both, ConcatDataset)
    assert plain([both[2], both[3], both[6]]) == plain([([4, 5],), 1, ([0, 1],)])


def hugging_face(tmp_path, names=("cat", "dog")):
    (tmp_path / "b.jpg").write_bytes(b"\xff\xd8 from a file\0")
    features = Features(
        {
            "label": ClassLabel(names=list(names)),
            "score": Value("float32"),
            "ids": List(Value("int16")),
            "grid": Array2D((1, 2), "uint8"),
            "at": Value("timestamp[s]"),
            "objects": List(
                {"kind": ClassLabel(names=["x", "y"]), "box": List(Value("float32"), 2)}
            ),
            "image": {"bytes": Value("binary"), "path": Value("string")},
            "audio": {"bytes": Value("binary"), "path": Value("string")},
        }
    )
    columns = {
        "label": [1, 0],
        "score": [None, 0.5],
        "ids": [[], [1, 2]],
        "grid": [[[1, 2]], [[3, 4]]],
        "at": [0, 60],
        "objects": [[], [{"kind": 1, "box": [0.5, 1.0]}]],
        "image": [
            {"bytes": b"\xff\xd8 within", "path": None},
            {"bytes": None, "path": str(tmp_path / "b.jpg")},
        ],
        "audio": [{"bytes": b"RIFF\0", "path": "a.wav"}, None],
    }
    source = datasets.Dataset.from_dict(columns, features)
    return source.cast_column("image", Image()).cast_column("audio", Audio())


@pytest.mark.parametrize("streamed", [False, True])
def test_a_hugging_face_dataset_keeps_its_types_labels_and_encoded_files(tmp_path, streamed):
    source = hugging_face(tmp_path)
    ds = cw.pack(source.to_iterable_dataset() if streamed else source, tmp_path / "a.h5")
    assert Features.from_dict(ds.features) == source.features
    assert ds.label_names == {"label": ["cat", "dog"], "objects.kind": ["x", "y"]}
    types = {"score": "f4", "ids": "i2", "grid": "u1", "at": "M8[s]", "objects.box": "f4"}
    assert {name: ds.get_column_dtype(name) for name in types} == types
    assert ds["image"]["bytes"].tolist() == [b"\xff\xd8 within", b"\xff\xd8 from a file\0"]
    assert ds["audio"] == [{"bytes": b"RIFF\0", "path": "a.wav"}, None]
    for name in ("label", "score", "ids", "grid", "objects"):
        assert plain(ds[name]) == plain(list(source[name]))
    assert cw.pack(ds, tmp_path / "b.h5").features == ds.features


def test_a_selection_and_a_transform_of_a_hugging_face_dataset_count(tmp_path):
    source = hugging_face(tmp_path).select([1, 1, 0])
    ds = cw.pack(source.with_format("numpy", columns=["label"]), tmp_path / "a.h5")
    assert plain(ds.to_dict()) == plain({"label": [0, 0, 1]})
    doubled = source.with_transform(lambda batch: {"n": [2 * n for n in batch["label"]]}, ["label"])
    assert cw.pack(doubled, tmp_path / "b.h5", num_workers=2)["n"].tolist() == [0, 0, 2]


def test_other_label_names_are_refused(tmp_path):
    paths = [tmp_path / "a.h5", tmp_path / "b.h5"]
    other = hugging_face(tmp_path, ["dog", "cat"])
    cw.pack(hugging_face(tmp_path), paths[0]).close()
    cw.pack(other, paths[1]).close()
    with pytest.raises(cw.Error, match="'label' has the label names"):
        cw.Dataset(paths)
    with pytest.raises(cw.Error, match="'label' has the label names"):
        cw.pack(other, paths[0], mode="a")
    assert len(cw.pack(hugging_face(tmp_path), paths[0], mode="a")) == 4


@pytest.mark.parametrize("step", ["filter", "map"])
def test_a_stream_packs_after_a_step_in_python(tmp_path, step):
    rows = [
        {"n": n, "tags": [{"id": n}] * (n % 2), "note": "a" if n % 3 else None} for n in range(70)
    ]
    features = datasets.Features(
        n=datasets.Value("int16"),
        tags=datasets.List({"id": datasets.Value("int8")}),
        note=datasets.Value("string"),
    )
    stream = datasets.Dataset.from_list(rows, features).to_iterable_dataset()
    stream = stream.map(lambda _: {"z": 1}) if step == "map" else stream.filter(lambda r: r["n"])
    with cw.pack(stream, tmp_path / "a.h5") as ds:
        assert list(ds) == list(stream)
        assert ds["n"].dtype == ("int64" if step == "map" else "int16")
