"""A framework that rlstash has never heard of needs one new file, and no edit."""

import shutil
from pathlib import Path

import pytest

import processes
import rlstash

FRAMEWORK = """
import array

draws = 0  # its global generator


class Vector:
    def __init__(self, values):
        self.memory = array.array("f", values)


class Net:
    def __init__(self, *values):
        table = {"w": Vector(values)}
        self.table = lambda: table  # no walk over attributes would find it
        self.training = True
        self.loads = 0

    def load(self, table):
        self.loads += 1
        for name, vector in table.items():
            self.table()[name].memory[:] = vector.memory

    def values(self):
        return list(self.table()["w"].memory)
"""

ADAPTER = """
import numpy as np
import toy

from rlstash.tree.adapter import Adapter, Framework, WeightViews
from rlstash.tree.array_adapter import ArrayAdapter


class Vectors(ArrayAdapter):
    kind = "toy"

    def host(self, array):
        return np.frombuffer(array.memory, np.float32)

    def empty(self, dtype, shape, flags, target):
        return toy.Vector(np.zeros(shape))


class Net(Adapter):
    kind = "toy.Net"
    strict = True
    is_model = True

    def get(self, obj):
        return dict(obj.table())

    def set(self, obj, state):
        obj.load(state)

    def extra(self, obj):
        return {"training": obj.training}

    def set_extra(self, obj, extra):
        obj.training = extra["training"]

    def weight_views(self, obj):
        return WeightViews(obj.table(), lambda: True)


class Toy(Framework):
    def get_global_rng(self):
        return {"toy": toy.draws}

    def set_global_rng(self, state):
        toy.draws = state.get("toy", toy.draws)


FRAMEWORK = Toy()


def adapter_for(cls):
    if issubclass(cls, toy.Vector):
        return Vectors()
    return Net() if issubclass(cls, toy.Net) else None
"""

SAVE = """
import toy
net = toy.Net(1, 2)
net.training = False
toy.draws = 7
with rlstash.Run("run") as run:
    run.save(0, {"net": net, "bare": toy.Vector([3])})
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Run scripts beside a copy of rlstash that has the one file more, and a checkpoint that it saved."""
    folder = tmp_path_factory.mktemp("toy")
    shutil.copytree(Path(rlstash.__file__).parent, folder / "rlstash")
    (folder / "rlstash/tree/adapters/toy.py").write_text(ADAPTER)
    (folder / "toy.py").write_text(FRAMEWORK)

    def run(code):
        return processes.finish(processes.start(code, cwd=folder))

    run(SAVE)
    return run


def test_a_resume_fills_its_objects_and_its_global_generator(run):
    code = """
        import toy
        net = toy.Net(0, 0)
        vector = net.table()["w"]
        with rlstash.Run("run") as run:
            run.resume({"net": net, "bare": None})
        print(net.values(), net.training, net.table()["w"] is vector, toy.draws)
        try:
            rlstash.open("run").restore(toy.Net(0, 0, 0), "net")
        except rlstash.StateMismatch as error:
            print("stored float32 (2,), but the target has float32 (3,)" in str(error))
    """
    assert run(code) == ["[1.0, 2.0] False True 7", "True"]


def test_a_restore_imports_it_to_make_its_arrays_and_a_load_does_not(run):
    code = """
        print(rlstash.open("run").load("net")["w"], "toy" in sys.modules)
        print(type(rlstash.open("run").restore(None, "bare")))
    """
    assert run(code) == ["[1. 2.] False", "<class 'toy.Vector'>"]


def test_load_weights_fills_its_models_and_its_arrays(run):
    code = """
        import toy
        print(rlstash.load_weights(toy.Net(0, 0), "run").target.values())
        print(rlstash.load_weights(toy.Net(0, 0), {"w": np.ones(3)}, mismatch="overlap").target.values())
        print(list(rlstash.load_weights({"w": toy.Vector([0, 0])}, "run", part="net").target["w"].memory))
    """
    assert run(code) == ["[1.0, 2.0]", "[1.0, 1.0]", "[1.0, 2.0]"]


def test_a_slot_swaps_members_into_its_model_by_plain_copies(run):
    code = """
        import toy
        with rlstash.Pool("pool") as pool:
            members = [pool.add(toy.Net(5, 6)), pool.add("run", part="net")]
            net = toy.Net(0, 0)
            slot = pool.slot(net)
            print([slot.load(member).values() for member in members * 2], net.loads)
    """
    assert run(code) == ["[[5.0, 6.0], [1.0, 2.0], [5.0, 6.0], [1.0, 2.0]] 2"]


def test_a_slot_fills_its_model_inside_a_dict(run):
    code = """
        import toy
        with rlstash.Pool("pool of dicts") as pool:
            member = pool.add({"net": toy.Net(5, 6), "bare": toy.Vector([7])})
            loaded = pool.slot({"net": toy.Net(0, 0), "bare": toy.Vector([0])}).load(member)
            print(loaded["net"].values(), list(loaded["bare"].memory))
    """
    assert run(code) == ["[5.0, 6.0] [7.0]"]


def test_a_fault_in_it_is_not_taken_for_damage(run):
    code = """
        import toy
        from rlstash.tree.adapters import toy as adapters
        adapters.np = None  # which `host` and `empty` need
        try:
            rlstash.Run("run").resume({"net": toy.Net(0, 0), "bare": None})
        except rlstash.Error as error:
            print(type(error).__name__, "AttributeError" in str(error))
    """
    assert run(code) == ["UnsupportedState True"]


def test_arrays_whose_kind_no_restore_would_find_are_refused_at_the_save(run):
    code = """
        import toy
        from rlstash.tree.adapters import toy as adapters
        adapters.Vectors.kind = "vector"
        try:
            rlstash.Run("other").save(0, {"bare": toy.Vector([0])})
        except TypeError as error:
            print(error)
    """
    assert run(code) == ["The kind of Vectors must be 'toy' or start with 'toy.'."]
