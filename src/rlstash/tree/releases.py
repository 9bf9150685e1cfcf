"""The oldest releases that are tested, and the error for a release that lacks something that its adapter needs.

No release is refused for its number alone, since much works on older ones.
"""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from rlstash.errors import UnsupportedState

OLDEST = {
    "ale_py": "0.10",
    "gymnasium": "0.29",
    "jax": "0.4.30",
    "mujoco": "3.0",
    "numpy": "1.26",
    "stable_baselines3": "2.3",
    "torch": "2.1",
}
_ADAPTERS = "rlstash.tree.adapters."
_LACKS = AttributeError, ImportError


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        explain(error)
        raise


def explain(error: Exception) -> None:
    """If an adapter missed a name in its library, make the error name the library's release, or raise one that does.

    What runs at each save calls this from an `except` of its own, which costs nothing until then.
    """
    lack = error if isinstance(error, _LACKS) else error.__cause__
    package = _package_that_lacks(lack) if isinstance(lack, _LACKS) else None
    if package is None:
        return
    explanation = lacks(package, str(lack))
    if lack is error:
        raise UnsupportedState(explanation) from error
    if is_older(package) and explanation not in str(error):  # these blocks nest
        error.args = (f"{error}\n{explanation}",)


def lacks(package: str, what: str) -> str:
    text = f"{package} {_version(package)} lacks something that rlstash relies on ({what})."
    if is_older(package):
        return f"{text} Upgrade it to {OLDEST[package]} or later."
    return f"{text} Upgrade rlstash, or go back to an earlier release of {package}."


def is_older(package: str) -> bool:
    return package in OLDEST and [] < _numbers(_version(package)) < _numbers(OLDEST[package])


def _version(package: str) -> str:
    return str(getattr(sys.modules.get(package), "__version__", "as installed"))


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)[:3]))


def _package_that_lacks(error: BaseException) -> str | None:
    """Return the package of the innermost adapter, unless the error came from a third party's code below it."""
    below: set[str] = set()
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_ADAPTERS):
            package = module.removeprefix(_ADAPTERS).partition(".")[0]
            return package if below <= {package, "importlib"} else None
        below.add(module.partition(".")[0])
    return None
