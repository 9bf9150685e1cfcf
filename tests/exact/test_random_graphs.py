"""Random object graphs: each resume equals the unbroken run or is warned of by path, and harms nothing outside."""

import copy
import itertools
import random
import warnings
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rlstash
from rlstash.run import fresh_states

SEEDS = range(120)
STEPS = 7
METHODS = [("state_dict", "load_state_dict"), ("get_state", "set_state"), ("get_weights", "set_weights")]


class Plain:
    count = 0

    def rise(self):
        self.count += 1

    def fall(self):
        self.count -= 2


def forgetful_class(getter, setter, names):
    def get(self):
        return {name: getattr(self, name) for name in names}

    return type("Forgetful", (Plain,), {getter: get, setter: lambda self, state: vars(self).update(state)})


class World:
    """A script. Each feature adds attributes to a random object, and returns what a step of training does to them."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        self.constants = []  # outside the state; training only reads them
        self.variables = []  # outside the state too; training writes to them through it
        self.unsavable = []  # the names of attributes that can only be warned of
        self.objects = [self.make_object() for _ in range(self.random.randint(2, 4))]
        self.state = SimpleNamespace(**{f"agent{n}": each for n, each in enumerate(self.objects)})
        features = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        self.moves = [self.random.choice(features)(self.pick(), f"part{n}") for n in range(self.random.randint(3, 7))]
        entries = list(vars(self.state).items())
        self.random.shuffle(entries)
        self.state = SimpleNamespace(**dict(entries))

    def make_object(self):
        remembered = self.random.sample(["count", "log"], self.random.randint(0, 2))
        cls = self.random.choice([Plain, forgetful_class(*self.random.choice(METHODS[:2]), remembered)])
        if self.random.random() < 0.2:
            cls = forgetful_class(*METHODS[2], ["count"])
        obj = cls()
        obj.count, obj.log = 0, []
        return obj

    def pick(self):
        return self.random.choice(self.objects)

    def array(self, *shape):
        values = np.arange(1.0, np.prod(shape) + 1).reshape(shape)
        return self.random.choice([np.array, torch.tensor])(values)

    def add_records(self, obj, name):
        vars(obj)[name] = deque(maxlen=3)

        def move(step):
            record = Plain()
            record.count, record.about = step, obj
            vars(obj)[name].append(record)
            obj.count += sum(each.count for each in vars(obj)[name])
            obj.log.append(step)

        return move

    def add_start_from_a_constant(self, obj, name):
        vars(obj)[name] = constant = self.random.choice([self.array(2), [1.0]])
        self.constants.append(constant)
        return lambda step: setattr(obj, name, vars(obj)[name] + constant)

    def add_variable(self, obj, name):
        vars(obj)[name] = variable = self.array(2)
        self.variables.append(variable)
        return lambda step: vars(obj)[name].__iadd__(step)

    def add_window(self, obj, name):
        data = self.array(STEPS + 3)
        self.constants.append(data)
        vars(obj)[name] = data[:2]

        def move(step):
            obj.count += int(vars(obj)[name][0])
            vars(obj)[name] = data[step + 1 : step + 3]

        return move

    def add_view(self, obj, name):
        other = self.pick()
        vars(other)[name + "rows"] = self.array(STEPS + 1, 2)
        vars(obj)[name] = vars(other)[name + "rows"][0]

        def move(step):
            vars(obj)[name] += step
            vars(obj)[name] = vars(other)[name + "rows"][step + 1]

        return move

    def add_pointer(self, obj, name):
        order = [self.pick() for _ in range(STEPS + 1)]
        in_root = self.random.random() < 0.5
        vars(self.state if in_root else obj)[name] = order[-1]

        def move(step):
            holder = vars(self.state if in_root else obj)
            holder[name].count += step
            holder[name] = order[step]

        return move

    def add_method(self, obj, name):
        order = [(self.pick(), self.random.choice(["rise", "fall"])) for _ in range(STEPS + 1)]
        vars(obj)[name] = getattr(*order[-1])

        def move(step):
            vars(obj)[name]()
            vars(obj)[name] = getattr(*order[step])

        return move

    def add_optimizer(self, obj, name):
        other = self.pick()
        alpha, rate = torch.zeros(1, requires_grad=True), torch.tensor(0.1)
        self.variables += alpha, rate
        nets = vars(other)[name + "nets"] = [torch.nn.Linear(1, 1) for _ in range(2)]
        vars(obj)[name] = torch.optim.SGD([alpha, *nets[0].parameters(), *nets[1].parameters()], rate, momentum=0.5)
        vars(other)[name + "best"] = nets[0]

        def move(step):
            optim, nets = vars(obj)[name], vars(other)[name + "nets"]
            optim.zero_grad()
            (nets[0](torch.ones(1)) + alpha - step).square().sum().backward()
            optim.step()
            rate.mul_(0.9)
            nets.reverse()
            if step % 4 == 2:
                vars(other)[name + "best"] = copy.deepcopy(nets[0])

        return move

    def add_iterator(self, obj, name):
        if type(obj) is Plain or self.random.random() < 0.5:  # in the first, it would fail the save
            return self.add_records(obj, name)
        vars(obj)[name] = itertools.count()
        self.unsavable.append(name)
        return lambda step: obj.log.append(next(vars(obj)[name]))

    def train(self, location, stop):
        for step in rlstash.Run(location).steps(self.state, stop):
            for move in self.moves:
                move(step)
        return shown([self.objects, self.variables], {}), shown(self.constants, {})


def shown(value, seen):
    """Describe a value, and who points at whom, without rlstash's help."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.tolist()
    if isinstance(value, list | deque):
        return [shown(item, seen) for item in value]
    if isinstance(value, torch.nn.Module):
        return shown(list(value.parameters()), seen)
    if isinstance(value, Plain):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = f"object {len(seen)}"
        return {name: shown(item, seen) for name, item in sorted(vars(value).items())}
    if hasattr(value, "__self__"):
        return value.__name__, shown(value.__self__, seen)
    return value if isinstance(value, int | float) else type(value).__name__


def fault(folder, seed):
    """Return what is wrong with this seed's resumes, or None."""
    fresh = World(seed)
    constants = shown(fresh.constants, {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        unbroken, _ = World(seed).train(folder / "unbroken", STEPS)
        for stop in (*sorted(fresh.random.sample(range(1, STEPS), 2)), STEPS):
            result, constants_after = World(seed).train(folder / "resumed", stop)
            if constants_after != constants:
                return "a constant changed"
    said = " ".join(str(warning.message) for warning in caught)
    if fresh.unsavable:
        return None if all(f"/{name}'" in said for name in fresh.unsavable) else f"not named: {fresh.unsavable}"
    if said:
        return f"a needless warning: {said}"
    return None if result == unbroken else "wrong in silence"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_resume_is_exact_or_says_so(tmp_path, seed):
    assert fault(tmp_path, seed) is None


def test_without_the_check_the_same_graphs_go_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(fresh_states, "capture_against", lambda state, fresh: rlstash.tree.capture(state))
    faults = set()
    for seed in SEEDS[:40]:
        try:
            faults.add(str(fault(tmp_path / str(seed), seed)).partition(":")[0])
        except rlstash.StateMismatch:
            continue
    assert faults >= {"a constant changed", "wrong in silence", "not named"}
