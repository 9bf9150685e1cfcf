"""A user who installed a wheel has no checkout, so no message may send them into one. Comments may."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "rlstash"
IN_THE_REPOSITORY = re.compile(
    r"(?<![\w/])(docs|examples|tests|benchmarks|src)/"
    r"|\w\.md\b|CONTRIBUTING|constraints\.txt|requirements-test"
    r"|\b(a|the|your|git) (clone|checkout)\b"
    r"|`make |\bmake (demo|test|docs|bench|soak)\b"
    r"""|pip install (-e )?["']?\."""
)


def pointers(source, *, is_help=False):
    """Return the strings that point into the repository. Docstrings count only if they are shown as help."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = set() if is_help else {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    sentences = [text for text in constants if isinstance(text, str) and (" " in text or "/" in text)]
    return [text for text in sentences if IN_THE_REPOSITORY.search(text)]


def test_no_message_points_into_the_repository():
    found = []
    for file in PACKAGE.rglob("*.py"):
        is_help = file.parent.name == "cli"
        found += [(file.name, text) for text in pointers(file.read_text(encoding="utf-8"), is_help=is_help)]
    assert found == []


@pytest.mark.parametrize(
    "advice",
    ["See docs/loop.md.", "See examples/demo.py.", "Do it in a clone.", "Run `make minio`.", "pip install '.[ray]'"],
)
def test_such_a_message_is_found(advice):
    assert pointers(f'raise Error(f"{{where}} failed. {advice}")')
    assert pointers(f'"""{advice}"""', is_help=True)
    assert not pointers(f'"""{advice}"""  # {advice}')
