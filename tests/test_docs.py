"""Runs the manual's examples, page by page, in an empty directory."""

import doctest
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CODE_BLOCK = re.compile(r"(<!-- not run -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)


def extract_examples(page):
    for skipped, language, text in CODE_BLOCK.findall(page.read_text(encoding="utf-8")):
        if not skipped and language == "python":
            yield language, text
        elif not skipped:
            lines = text.replace("\\\n", " ").splitlines()
            yield from ((language, line) for line in lines if line.startswith("lowlight "))


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if any(extract_examples(page))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, text in extract_examples(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        else:
            command = [sys.executable, "-m", *shlex.split(text, comments=True)]
            process = subprocess.run(command, capture_output=True, text=True, timeout=200)
            assert process.returncode == 0, f"{text}\n{process.stderr}"


@pytest.mark.parametrize("listing", ["mkdocs.yml", "README.md", "docs/index.md"])
def test_navigation_lists_every_page(listing):
    """Zensical's strict mode does not report a page that the navigation omits."""
    listed_names = set(re.findall(r"[\w-]+\.md", (ROOT / listing).read_text(encoding="utf-8")))
    assert {page.name for page in ROOT.glob("docs/*.md")} - listed_names <= {"index.md"}


SOURCES = [path for path in sorted(ROOT.glob("src/**/*.py")) if ">>> " in path.read_text(encoding="utf-8")]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
def test_docstring_examples_pass(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
    failed_count, attempted_count = doctest.testmod(import_module(name))
    assert attempted_count
    assert not failed_count


def test_import_loads_no_large_library():
    libraries = "{'numpy', 'numba', 'napari', 'qtpy', 'dask'}"
    code = f"import sys, lowlight, lowlight.core.registry; assert not {libraries} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
