"""Every `python` block of a page runs, in order, in an empty folder. Fragments are fenced as `py`.

`make docs` checks the anchors, and examples/test_tour.py follows the tour.
"""

import inspect
import pkgutil
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

import rlstash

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


def test_the_reference_has_every_public_call_with_an_example():
    names = re.findall(r"^::: (\S+)\.(\w+)$", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    listed = [pkgutil.resolve_name(f"{module}:{name}") for module, name in names]
    public = [getattr(rlstash, name) for name in rlstash.__all__]
    errors = [each for each in public if inspect.isclass(each) and issubclass(each, Exception)]
    assert [each for each in public if each not in listed + errors] == []
    assert [each for each in errors if each.__name__ not in (ROOT / "docs" / "errors.md").read_text()] == []

    methods = [method for each in listed for name, method in vars(each).items() if not name.startswith("_")]
    needs_none = {"Report", "Follower", "Slot", "flush", "close", "submit", "shutdown"}
    for call in listed + list(filter(inspect.isfunction, methods)):
        if call.__name__ not in needs_none:
            example = inspect.getdoc(call).partition("\n\nExample:\n")[2]
            assert example, call
            compile(textwrap.dedent(example), call.__qualname__, "exec")
