"""The manual's Python examples run, its links lead somewhere, and its tables are current."""

import re
import shutil
from functools import partial
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

import calitune
from calitune.cli.main import app
from scripts import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
FOLDERS = ("calitune", "stages", "benchmarks", "scripts", "tests")
QUICK = {"data.image_size": 32, "finetune.epochs": 0, "model.backbone": "timm:resnet18.a1_in1k"}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def quick_fit(fit, source, out, params=None, **options):
    """The real one, on smaller images and without a fine-tune."""
    return fit(source, out, dict(params or {}) | QUICK, **options)


@pytest.mark.slow
def test_the_python_examples_run(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for row in range(120):
        folder = Path("photos", ["cat", "dog"][digits[0].targets[row] % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(digits[0].images[row]).save(folder / f"{row}.png")
    shutil.copytree("photos/cat", "new-images")
    shutil.copy(next(Path("new-images").iterdir()), "a.png")
    calitune.fit("photos", "models", QUICK)
    CliRunner().invoke(app, ["export", "models/bundle", "model.onnx"], catch_exceptions=False)
    monkeypatch.setattr(calitune, "fit", partial(quick_fit, calitune.fit), raising=False)

    assert examples(PAGES[0])
    for page in PAGES:
        names = {}  # a page's examples may build on each other
        for code in examples(page):
            exec(compile(code, page.name, "exec"), names)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_index_leads_to_every_page():
    index = ROOT / "docs/README.md"
    linked = re.findall(r"\]\(([^)#]+)", index.read_text(encoding="utf-8"))
    assert {index, *(index.parent / name for name in linked)} == set(ROOT.glob("docs/**/*.md"))


def test_the_pages_that_the_source_names_exist():
    sources = [path for name in FOLDERS for path in (ROOT / name).rglob("*.py")]
    text = "".join(path.read_text(encoding="utf-8") for path in sources)
    named = set(re.findall(r"docs/[\w/-]+\.md", text))
    assert named and not [name for name in named if not (ROOT / name).exists()]


def test_the_generated_tables_are_current():
    texts = [page.read_text(encoding="utf-8") for page in PAGES]
    assert sorted(reference.PLACE.findall("".join(texts))) == sorted(reference.TABLES)
    for text in texts:
        assert text == reference.updated(text), "run: python -m scripts.reference"
