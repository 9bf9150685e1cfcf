"""What import-linter cannot check of the map in CONTRIBUTING.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "rlstash"
MODULES = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def is_on_self(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("self", "cls")


def private_names_defined(module):
    names = set()
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_on_self(node):
            names.add(node.attr)
    return set(filter(is_private, names))


def private_names_used(module):
    names = set()
    for node in ast.walk(module):
        if isinstance(node, ast.Attribute) and not is_on_self(node):
            names.add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            names.update(alias.name for alias in node.names)
    return set(filter(is_private, names))


def test_no_module_uses_the_private_names_of_another():
    defined = {path: private_names_defined(module) for path, module in MODULES.items()}
    ours = set().union(*defined.values())
    ours -= {"_replace", "_asdict", "_fields"}  # a namedtuple's public methods
    ours -= {Path(path).stem for path in MODULES}  # a package's own private files
    borrowed = []
    for path, module in MODULES.items():
        if not path.startswith("tree/adapters/"):  # which need their frameworks' private names, some spelt as ours are
            borrowed += [(path, name) for name in private_names_used(module) & (ours - defined[path])]
    assert borrowed == []


def test_the_map_names_every_room_and_only_files_that_exist():
    text = (ROOT / "CONTRIBUTING.md").read_text().partition("## Map")[2]
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", text))
    rooms = {re.sub("/.*", "/", path) for path in MODULES if not path.startswith("__")}
    assert rooms - named == set()

    paths = ["/" + path for path in MODULES]
    in_package = [name for name in named if not name.startswith(("tests/", "src/"))]
    assert [name for name in in_package if not any("/" + name in path for path in paths)] == []
