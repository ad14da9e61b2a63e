"""It installs and runs outside the checkout: from a wheel, an sdist and a git URL."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*words, **options):
    result = subprocess.run([*map(str, words)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A clone of the last commit, what builds from it, and an environment that is all its own."""
    folder = tmp_path_factory.mktemp("install")
    run("git", "clone", "--quiet", ROOT, folder / "clone")
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", folder / "clone")
    run(sys.executable, "-m", "venv", folder / "env")
    return folder


@pytest.mark.parametrize(
    ("origin", "compiler", "kernel"),
    [("*.whl", "", "C"), ("*.tar.gz", "", "C"), ("git", "", "C"), ("*.tar.gz", "false", "NumPy")],
)
def test_an_install_runs_the_demo(place, tmp_path, origin, compiler, kernel):
    bin = place / "env" / "bin"
    source = (
        f"git+{(place / 'clone').as_uri()}"
        if origin == "git"
        else next((place / "dist").glob(origin))
    )
    run(bin / "pip", "uninstall", "--yes", "chunkwright")
    run(
        bin / "pip",
        "install",
        "--no-cache-dir",
        source,
        env=os.environ | ({"CC": compiler} if compiler else {}),
    )
    assert f"({kernel} kernel)" in run(bin / "chunkwright", "--version", cwd=tmp_path)
    assert "verified equal" in run(bin / "chunkwright", "demo", cwd=tmp_path)
    package = next((place / "env").glob("lib/*/site-packages/chunkwright"))
    assert (package / "py.typed").exists()
