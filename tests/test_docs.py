"""The examples of each page run, in order, in an empty folder; and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import chunkwright as cw
from chunkwright.cli.main import _COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"(?P<skip><!-- not run: .+ -->\n)?^```(?P<kind>\w*)\n(?P<code>[\s\S]*?)^```$", re.M
)


def examples(page):
    blocks = BLOCK.finditer(page.read_text())
    return [
        (b["kind"], b["code"]) for b in blocks if b["kind"] in ("python", "sh") and not b["skip"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    shell = "__import__('subprocess').run(['bash', '-eu', '-c', {!r}], check=True)"
    steps = [code if kind == "python" else shell.format(code) for kind, code in examples(page)]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    result = subprocess.run(
        [sys.executable, "-c", "\n".join(steps)],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_architecture_names_only_paths_that_exist():
    source = ROOT / "src" / "chunkwright"
    tour, hazards = (ROOT / "docs" / "architecture.md").read_text().split("\n## Hazards\n")
    for text, roots in (tour, [ROOT, source]), (hazards, [source, source / "formats" / "hdf5"]):
        paths = re.findall(r"`([\w/]+(?:\.py|\.c|/))`", text)
        assert paths
        assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_the_reference_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text()
    members = [name for kind in (cw.File, cw.Array) for name in dir(kind) if name[0] != "_"]
    public = [*cw.__all__, *cw.sources.__all__, *cw.errors.__all__, *members]
    assert [name for name in public if not re.search(rf"\b{name}\b", text)] == []


@pytest.mark.parametrize(
    ("kind", "page"),
    [(cw.Dataset, "datasets"), (cw.Log, "logs"), (cw.Plan, "choosing-chunks")],
)
def test_each_guide_names_the_members_of_its_class(kind, page):
    words = set(re.findall(r"\w+", (ROOT / "docs" / f"{page}.md").read_text()))
    assert [name for name in dir(kind) if name[0] != "_" and name not in words] == []


@pytest.mark.parametrize("command", _COMMANDS)
def test_the_reference_names_every_option(command, capsys):
    from chunkwright.cli.main import _parser

    with pytest.raises(SystemExit):
        _parser([command]).parse_args([command, "--help"])
    text = (ROOT / "docs" / "cli.md").read_text()
    options = set(
        re.findall(r"(?<![\w-])--[a-z][a-z-]+[a-z]", capsys.readouterr().out.split("\n\n")[0])
    )
    assert [option for option in options if f"`{option}" not in text] == []
