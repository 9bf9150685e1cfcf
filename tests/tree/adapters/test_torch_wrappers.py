"""The `module.` that parallel training adds to a model's names. `DataParallel` needs no job, and adds the same."""

import pytest
import torch
from torch import nn

import rlstash

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA")


class Scaled(nn.Module):
    """One of its layers is really called `module`."""

    def __init__(self, wrap):
        super().__init__()
        self.module = wrap(nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1)))
        self.weight = nn.Parameter(torch.randn(2))


def plain(module):
    return module


def compiled(module):
    return torch.compile(nn.DataParallel(module), backend="eager")


def agent(outer, inner):
    layers = {"actor": inner(nn.Linear(2, 2)), "scaled": outer(Scaled(inner)), "only": nn.ModuleDict()}
    layers["only"]["module"] = inner(nn.Linear(2, 2))
    return outer(nn.ModuleDict(layers))


def dropout_of(model):
    return next(module for module in model.modules() if isinstance(module, nn.Dropout))


def saved(tmp_path, state):
    with rlstash.Run(tmp_path / "run") as run:
        run.save(0, state)
    return rlstash.open(tmp_path / "run")


def assert_equal(one, other):
    assert [each.tolist() for each in one.parameters()] == [each.tolist() for each in other.parameters()]


WAYS = [(plain, plain), (nn.DataParallel, plain), (plain, nn.DataParallel), (compiled, nn.DataParallel)]


@pytest.mark.parametrize("before", WAYS)
@pytest.mark.parametrize("after", WAYS)
def test_wrapped_and_plain_models_take_each_others_checkpoints(tmp_path, before, after):
    old = agent(*before).eval()
    dropout_of(old).p = 0.3
    new = agent(*after)
    saved(tmp_path, {"model": old}).restore({"model": new})
    assert_equal(old, new)
    assert dropout_of(new).p == 0.3
    assert not any(module.training for module in new.modules())


def test_a_layer_called_module_is_not_taken_for_a_wrapper(tmp_path):
    old = nn.Linear(2, 2)
    old.module = nn.Linear(2, 2)
    with pytest.raises(rlstash.StateMismatch, match=r"module\.weight"):
        saved(tmp_path, {"model": old}).restore({"model": nn.Linear(2, 2)})


def test_a_state_dict_may_make_up_a_level_called_module(tmp_path):
    class Prefixed(nn.Linear):
        def state_dict(self, **options):
            return {f"module.{name}": value for name, value in super().state_dict(**options).items()}

        def load_state_dict(self, state, **options):
            return super().load_state_dict({name.removeprefix("module."): value for name, value in state.items()})

    old, new = Prefixed(2, 2), Prefixed(2, 2)
    saved(tmp_path, {"model": old}).restore({"model": new})
    assert_equal(old, new)


def test_parts_keep_the_stored_names_and_accept_the_plain_ones(tmp_path):
    inner = nn.ModuleDict({"body": nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.3))})
    checkpoint = saved(tmp_path, {"model": nn.DataParallel(inner)})
    assert list(checkpoint.load("model")) == ["module.body.0.weight", "module.body.0.bias"]
    assert list(checkpoint.load("model/module/body")) == list(checkpoint.load("model/body")) == ["0.weight", "0.bias"]
    assert checkpoint.load("model/body.0.bias").tolist() == inner.body[0].bias.tolist()
    body = checkpoint.restore(nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1)), part="model/body")
    assert_equal(body, inner)
    assert body[1].p == 0.3


@pytest.mark.parametrize(("before", "after"), [(plain, nn.DataParallel), (nn.DataParallel, plain), (plain, compiled)])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("is_warm_start", [False, True])
def test_a_state_may_hold_both_a_module_and_its_wrapper(tmp_path, before, after, order, is_warm_start):
    def build(wrap):
        inner = nn.Linear(2, 2)
        entries = [("inner", inner), ("model", wrap(inner)), ("optimizer", torch.optim.Adam(inner.parameters()))]
        return dict(entries[::order])

    with rlstash.Run(tmp_path / "run") as run:
        old, _ = run.resume(build(before))
        run.save(0, old)
    new = build(after)
    own = dict(new)
    with rlstash.Run(tmp_path / ("fork" if is_warm_start else "run")) as run:
        resumed, _ = run.resume(new, warm_start=tmp_path / "run")
    assert all(resumed[name] is own[name] for name in own)
    assert_equal(old["inner"], new["inner"])


def test_two_models_do_not_go_into_one(tmp_path):
    checkpoint = saved(tmp_path, {"inner": nn.Linear(2, 2), "model": nn.DataParallel(nn.Linear(2, 2))})
    with pytest.raises(rlstash.StateMismatch, match="two were stored"):
        checkpoint.restore(dict.fromkeys(["inner", "model"], nn.Linear(2, 2)))
