"""Programs keep working: a line of public.txt may be added, or gain an optional argument, but never go."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import typer

import rlstash
from rlstash.cli.app import app

MODULES = ["rlstash", *(f"rlstash.{name}" for name in ("sb3", "hf", "gym", "ray", "compat.dopamine", "compat.trax"))]
# Only rlstash makes these, so their constructors are private. Their members are pinned on what it returns.
FOR_ANNOTATIONS = {f"rlstash.{name}" for name in ("Follower", "Member", "Report", "Slot")}


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return re.sub("<object object at .*?>", "...", str(inspect.Signature(bare)))


def describe(name, value):
    if name in FOR_ANNOTATIONS:
        yield name
    elif not callable(value):
        yield f"{name} = {value!r}"
    elif not inspect.isclass(value):
        yield name + signature(value)
    elif issubclass(value, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        yield name + signature(value)
        yield from members(name, value)


def members(name, cls, fields=()):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("rlstash")]
    names = {key for base in ours for key in (*vars(base), *inspect.get_annotations(base))} | set(fields)
    for key in sorted(key for key in names if not key.startswith("_") or key in ("__enter__", "__getitem__")):
        member = getattr(cls, key, None)
        yield f"{name}.{key}" + (signature(member) if inspect.isfunction(member) else "")


def commands(name, command):
    yield " ".join([name, *("/".join(each.opts) for each in command.params)])
    for key, child in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {key}", child)


def surface(folder):
    for name in MODULES:
        module = importlib.import_module(name)
        for key in module.__all__:
            yield from describe(f"{name}.{key}", getattr(module, key))
    with rlstash.Pool(folder / "pool") as pool:
        member = pool.add(weights := {"w": np.zeros(1)})
        returned = {"member": member, "slot": pool.slot(weights), "payoffs": pool.payoffs()}
        returned |= {"report": rlstash.load_weights(weights, member), "follower": rlstash.follow(folder / "run")}
    for name, value in returned.items():
        yield from members(f"<{name}>", type(value), getattr(value, "__dict__", ()))
    yield from commands("$ rlstash", typer.main.get_command(app))


def test_the_public_surface_is_the_pinned_one(tmp_path):
    assert list(surface(tmp_path)) == Path(__file__).with_name("public.txt").read_text().splitlines()


def test_the_import_needs_no_framework_and_nothing_of_posix():
    code = """
import os, signal, sys
import numpy, typer, rich.console
for name in "fork register_at_fork readv writev sched_getaffinity getuid uname".split():
    delattr(os, name)
del signal.SIGUSR1, signal.SIGKILL
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "termios"]))
import rlstash, rlstash.cli.app
rlstash.Pool, rlstash.load_weights, rlstash.check_resume
print(*sorted({"torch", "jax", "gymnasium", "scipy", "obstore", "h5py", "ray", "matplotlib"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
