"""Every `python` block of a page runs, in order, in an empty folder. Fragments are fenced as `py`."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for block in found]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_fragments_parse_and_links_lead_somewhere(page):
    for block in blocks(page, "py"):
        compile(block, str(page), "exec")
    links = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    )
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_each_row_of_the_stacks_names_tests_that_exist():
    lines = (ROOT / "docs" / "stacks.md").read_text().splitlines()
    rows = [line for line in lines if line.startswith("| ") and not line.endswith("| Tests |")]
    assert rows
    for row in rows:
        tests = re.findall(r'\]\(\.\./(tests/\S+\.py)(?: "(\w+)")?\)', row)
        assert tests, row
        for file, name in tests:
            assert (f"def {name}(" if name else "def test_") in (ROOT / file).read_text(), (file, name)
