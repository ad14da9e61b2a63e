"""Public files from other projects, read in place. They are not part of this repository."""

import csv
import os
from pathlib import Path

import pytest

_BESIDE_CHECKOUT = Path(__file__).resolve().parents[3] / "shared" / "corpus"
CORPUS = Path(os.environ.get("CHUNKWRIGHT_CORPUS", _BESIDE_CHECKOUT))
_ABSENT = "the corpus of public files is absent; set CHUNKWRIGHT_CORPUS to its folder"


def corpus_file(name):
    if not CORPUS.is_dir():
        pytest.skip(_ABSENT)
    return CORPUS / name


def corpus_files(*folders):
    """Parameters for a test: the path of each file or store under the given top folders."""
    if not CORPUS.is_dir():
        return [pytest.param(None, marks=pytest.mark.skip(reason=_ABSENT), id="corpus")]
    with open(CORPUS / "MANIFEST.tsv", newline="") as manifest:
        names = [row["file"] for row in csv.DictReader(manifest, delimiter="\t")]
    return [pytest.param(CORPUS / name, id=name) for name in names if name.split("/")[0] in folders]
