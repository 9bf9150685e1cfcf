import ast
import functools
import warnings
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import processes
import rlstash
from rlstash import StateMismatch, load_policy, load_weights, sources, weights
from rlstash.storage import Folder


class Net(nn.Module):
    def __init__(self, inputs=4, hidden=8, outputs=2):
        super().__init__()
        self.fc, self.norm, self.head = nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.Linear(hidden, outputs)

    def forward(self, x):
        return self.head(self.norm(self.fc(x)))


class Holder:
    def __init__(self, weights):
        self.weights = weights

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights, self.was_set = weights, True


@pytest.fixture
def save(tmp_path_factory):
    def save(state, **options):
        with rlstash.Run(folder := tmp_path_factory.mktemp("run"), **options) as run:
            run.save(0, state)
        return folder

    return save


def values(module):
    return [tensor.tolist() for tensor in module.state_dict().values()]


def trained(model):
    optim = torch.optim.Adam(model.parameters())
    model(torch.randn(3, model.fc.in_features)).sum().backward()
    optim.step()
    return optim


def test_finds_the_model_and_reads_only_its_bytes(save, monkeypatch):
    model, new = Net(), Net()
    replay = np.random.default_rng(0).random(1 << 20)
    run = save({"model": model, "optim": trained(model), "replay": replay, "agent": SimpleNamespace(model=model)})
    sizes = []
    read, read_into = Folder.read, Folder.read_into
    monkeypatch.setattr(Folder, "read", lambda *args: sizes.append(len(data := read(*args))) or data)
    monkeypatch.setattr(Folder, "read_into", lambda *args: sizes.append(size := read_into(*args)) or size)
    parameter = new.fc.weight
    report = load_weights(new, run)
    assert values(new) == values(model)
    assert (report.target, report.loaded) == (new, list(model.state_dict()))
    assert report.missing == report.unexpected == report.mismatched == []
    assert new.fc.weight is parameter
    assert 0 < sum(sizes) < 100_000


def test_two_parts_that_fit_equally_are_listed(save):
    online, target, new = Net(), Net(), Net()
    run = save({"online": online, "target": target, "critic": Net(outputs=1)})
    with pytest.raises(StateMismatch, match=r"'online', 'target'\. Choose one"):
        load_weights(new, run)
    load_weights(new, run, part="target")
    assert values(new) == values(target)
    assert load_weights(Net(outputs=1), run).loaded
    with pytest.raises(StateMismatch, match="no part 'onlin'"):
        load_weights(new, run, part="onlin")


def test_a_part_may_be_the_start_of_flat_names(save):
    model, head = Net(), nn.Linear(8, 2)
    load_weights(head, save({"model": model}), part="model/head")
    assert values(head) == values(model.head)


@pytest.mark.parametrize("mismatch", ["zero", "overlap", "keep"])
def test_a_grown_input_layer(save, mismatch):
    old, new = Net().eval(), Net(inputs=6).eval()
    run, before = save({"model": old}), new.fc.weight.detach().clone()
    with pytest.raises(StateMismatch, match=r"fc\.weight.*\(8, 4\).*\(8, 6\)"):
        load_weights(new, run)
    report = load_weights(new, run, mismatch=mismatch)
    assert report.mismatched == ["fc.weight"]
    assert torch.equal(new.fc.weight[:, :4], before[:, :4] if mismatch == "keep" else old.fc.weight)
    assert torch.equal(new.fc.weight[:, 4:], before[:, 4:] * (mismatch != "zero"))
    if mismatch == "zero":
        x = torch.randn(5, 6)
        torch.testing.assert_close(new(x), old(x[:, :4]))


def test_a_mismatch_function_and_its_faults():
    source, layer = {"weight": np.arange(6, dtype=np.float32).reshape(3, 2), "bias": np.ones(2, "f")}, nn.Linear(3, 2)
    before = values(layer)
    with pytest.raises(StateMismatch, match="transpose"):
        load_weights(layer, source)
    with pytest.raises(StateMismatch, match=r"function made 'weight' \(3, 2\)"):
        load_weights(layer, source, mismatch=lambda name, stored, current: stored)
    with pytest.raises(ZeroDivisionError):
        load_weights(layer, source, mismatch=lambda name, stored, current: current.fill(0) or 1 / 0)
    with pytest.raises(StateMismatch, match="shape"):
        load_weights(layer, {**source, "weight": np.ones(6, "f")}, mismatch="zero")
    assert values(layer) == before
    load_weights(layer, source, mismatch=lambda name, stored, current: torch.from_numpy(stored).T)
    assert values(layer) == [source["weight"].T.tolist(), [1, 1]]


def test_wrappers_need_no_option(tmp_path):
    model, plain, inner = Net(), Net(), Net()
    torch.save({f"module._orig_mod.{name}": value for name, value in model.state_dict().items()}, tmp_path / "a.pt")
    torch.save(model.state_dict(), tmp_path / "b.pt")
    load_weights(plain, tmp_path / "a.pt")
    wrapped = nn.DataParallel(torch.compile(inner, backend="eager"))
    load_weights(wrapped, tmp_path / "b.pt")
    assert values(plain) == values(inner) == values(model)
    load_weights(plain, tmp_path / "a.pt", rename={r"^fc\.": "fc."})
    assert len(load_weights(wrapped, tmp_path / "b.pt", skip=["head.*"]).loaded) == len(values(model)) - 2
    load_weights(compiled := torch.compile(Net(), backend="eager"), tmp_path / "a.pt")
    assert values(compiled) == values(model)


def test_a_layer_that_is_really_called_module():
    target = {"module": {"w": np.zeros(1)}, "w": np.zeros(1)}
    load_weights(target, {"w": np.ones(1), "module.w": np.full(1, 2.0)})
    assert (target["w"], target["module"]["w"]) == (1, 2)


def test_escaped_dots_need_no_option():
    assert load_weights({"l0.w": np.zeros(1)}, {"l0_dot_w": np.ones(1)}).loaded == ["l0.w"]


def test_tensorflow_names(tmp_path):
    np.savez(tmp_path / "p.npz", **{"policy/net//dense/kernel:0": np.ones((2, 2)), "policy/out/bias:0": np.ones(2)})
    target = {"net": {"dense": {"kernel": np.zeros((2, 2))}}, "out.bias": np.zeros(2)}
    assert load_weights(target, tmp_path / "p.npz").loaded == ["net/dense/kernel", "out.bias"]
    assert target["out.bias"].all()


@pytest.mark.parametrize(
    "change",
    [
        lambda name: f"model.{name}",
        lambda name: name.replace("fc", "encoder.0").replace("head", "pi"),
        lambda name: name.replace("weight", "kernel"),
        lambda name: name.upper() + "[x]",
    ],
)
def test_the_suggested_rename_works(save, change):
    model, new = Net(), Net()
    run = save({"model": {change(name): value for name, value in model.state_dict().items()}, "obs": np.zeros(4)})
    with pytest.raises(StateMismatch, match=r"missing: 'fc\.weight'") as error:
        load_weights(new, run)
    assert f"unexpected: {change('head.weight')!r}" in str(error.value)
    rules = ast.literal_eval(str(error.value).partition("rename=")[2].splitlines()[0])
    load_weights(new, run, rename=rules)
    assert values(new) == values(model)


def test_the_suggested_rename_includes_the_given_one_when_a_shape_differs_too():
    source = {"old.a": np.ones(2), "old.b": np.ones(3)}
    target = {"new.a": np.zeros(5), "new.c": np.zeros(3)}
    with pytest.raises(StateMismatch, match=r"shape: 'new\.a'") as error:
        load_weights(target, source, rename={"^old": "new"})
    rules = ast.literal_eval(str(error.value).partition("rename=")[2].splitlines()[0])
    assert load_weights(target, source, rename=rules, mismatch="keep").loaded == ["new.c"]


def test_rename(save):
    model, layer = Net(), nn.Linear(8, 2)
    run = save({"model": model, "obs": np.zeros(3)})
    with pytest.raises(StateMismatch, match="rule 'typo' matches none"):
        load_weights(Net(), run, rename={"typo": "x"})
    with pytest.raises(StateMismatch, match="turns both"):
        load_weights(Net(), run, rename={"^fc": "head"})
    load_weights(layer, run, rename={"^head": "last", r"^last\.(.*)": r"\1"}, unexpected="ignore")
    assert values(layer) == values(model.head)
    table = dict.fromkeys(model.state_dict()) | {"head.weight": "weight", "head.bias": "bias"}
    assert load_weights(nn.Linear(8, 2), run, rename=table.__getitem__).loaded == ["weight", "bias"]


def test_missing_unexpected_and_skip():
    source, target = {"a": np.ones(2), "b": np.ones(2), "n": 3}, {"a": np.zeros(2), "c": np.zeros(3)}
    for options in [{}, {"missing": "keep"}, {"unexpected": "ignore"}]:
        with pytest.raises(StateMismatch):
            load_weights(target, source, **options)
    assert not target["a"].any()
    report = load_weights(target, source, missing="keep", unexpected="ignore")
    assert (report.loaded, report.missing, report.unexpected) == (["a"], ["c"], ["b"])
    with pytest.warns(rlstash.StashWarning, match="'typo' matches none"):
        assert load_weights(target, source, skip=["[bc]", "typo"]).missing == []
    with pytest.raises(StateMismatch, match="nothing would be loaded"):
        load_weights({"z": np.zeros(2)}, source, missing="keep", unexpected="ignore")


@pytest.mark.parametrize(
    "options",
    [
        {"missing": "ignore"},
        {"unexpected": "keep"},
        {"mismatch": None},
        {"rename": {"(": ""}},
        {"rename": "a"},
        {"part": 1},
    ],
)
def test_wrong_arguments(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        load_weights({"a": np.zeros(1)}, {"a": np.ones(1)}, **options)


@pytest.mark.parametrize("target", [None, "model", Net, {}])
def test_a_target_without_weights(target):
    with pytest.raises(TypeError, match="holds no weights"):
        load_weights(target, {"a": np.ones(1)})


@pytest.mark.parametrize(
    ("stored", "dtype", "outcome"),
    [
        (np.array([0.5, np.nan]), "f4", "exact"),
        (np.array([3, 4], ">i8"), "i4", "exact"),
        (np.array([0.1, 1]), "f4", "rounded"),
        (np.array([1e6, 1], "f4"), "f2", "error"),
        (np.array([0.5, 1]), "i8", "error"),
        (np.array([-1, 1], "i1"), "u1", "error"),
        (np.array([1j, 1]), "f8", "error"),
    ],
)
def test_dtypes(stored, dtype, outcome):
    target = {"w": np.zeros(2, dtype)}
    if outcome == "error":
        with pytest.raises(StateMismatch, match="cannot hold"):
            load_weights(target, {"w": stored})
        assert not target["w"].any()
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        load_weights(target, {"w": stored})
    assert len(caught) == (outcome == "rounded")
    np.testing.assert_array_equal(target["w"], stored.astype(dtype), strict=True)


def test_bfloat16_and_lazy_modules(save):
    model = Net().bfloat16()
    run, same, wide = save({"model": model}), Net().bfloat16(), Net()
    wide.fc = nn.LazyLinear(8)
    load_weights(same, run)
    load_weights(wide, run)
    assert values(same) == values(wide) == values(model)
    assert wide(torch.ones(2, 4)).dtype == torch.float32


def test_tied_weights():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    one = np.ones((2, 2), "f")
    assert load_weights(model, {"0.weight": one}).loaded == ["0.weight", "1.weight"]
    with pytest.raises(StateMismatch, match="tied"):
        load_weights(model, {"0.weight": 2 * one, "1.weight": 3 * one})
    assert values(model) == [one.tolist()] * 2
    assert model[1].weight is model[0].weight


def test_extra_state_and_a_module_that_fails_midway(save):
    class Fussy(nn.Linear):
        scale = 1

        def get_extra_state(self):
            return {"scale": self.scale}

        def set_extra_state(self, state):
            self.scale = 1 / state["scale"]

    old, new = Fussy(2, 2), Fussy(2, 2)
    old.scale = 4
    load_weights(new, save({"model": old}))
    assert (new.scale, new.weight.tolist()) == (0.25, old.weight.tolist())
    other = Fussy(2, 2)
    other.scale = 0
    with pytest.raises(ZeroDivisionError):
        load_weights(new, save({"model": other}))
    assert new.weight.tolist() == old.weight.tolist()


@pytest.mark.parametrize("make", [lambda x: {"a.w": x, "scale": float(x[0])}, lambda x: [x, x + 1], lambda x: x])
def test_get_weights_and_set_weights(save, make):
    target = Holder(before := make(np.zeros(2)))
    assert load_weights(target, save({"policy": Holder(make(np.ones(2))), "obs": np.ones(5)})).target is target
    assert target.was_set
    np.testing.assert_equal(target.weights, make(np.ones(2)))
    np.testing.assert_equal(before, make(np.zeros(2)))


def test_numpy_trees_and_plain_objects_are_filled_in_place(save):
    Layer = namedtuple("Layer", "w b")

    class Policy:
        def __init__(self, value):
            self.layers, self.rate, self.me = [Layer(np.full(2, value), np.float64(value))], value, self

    target = Policy(0.0)
    array = target.layers[0].w
    load_weights(target, save({"policy": Policy(1.0)}))
    assert (array.tolist(), target.layers[0].b, target.rate) == ([1, 1], 1, 0)


def test_jax(save):
    import equinox
    import flax
    import jax
    import optax
    from flax import nnx

    def same(one, other):
        return all(map(np.array_equal, jax.tree.leaves(one), jax.tree.leaves(other)))

    old, new = ({"params": {"Dense_0": {"kernel": jax.numpy.full((2, 3), value)}}} for value in (1.0, 0.0))
    run = save({"params": old, "opt_state": optax.adam(0.1).init(old)})
    for target in (new, new["params"], flax.core.freeze(new), jax.eval_shape(lambda: new)):
        result = load_weights(target, run).target
        assert type(result) is type(target)
        assert same(result, old)
        assert isinstance(jax.tree.leaves(result)[0], jax.Array)
    assert not same(new, old)

    old, new = (equinox.nn.Linear(2, 3, key=jax.random.key(seed)) for seed in (0, 1))
    assert same(load_weights(new, save({"model": old})).target, old)

    def module(seed, inputs=2):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(inputs, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    old, grown = module(0), module(1, 4)
    for source in (save({"model": old}), save({"model": nnx.state(old)})):
        new = module(1)
        assert load_weights(new, source).target is new
        assert same(nnx.state(new, nnx.Param), nnx.state(old, nnx.Param))
    load_weights(grown, source, mismatch="zero")
    assert grown.layers[0].in_features == 4
    assert load_policy(source, lambda: module(2), device="cpu").layers[1].deterministic


def test_read(save):
    model = Net()
    run = save({"q": model, "optim": trained(model), "obs": np.zeros(4), "replay": {"rewards": np.zeros(9)}})
    assert list(weights.read(sources.reader(run))) == list(model.state_dict())
    assert weights.read(sources.reader(run), rename={"^fc": "one"})["one.bias"].tolist() == model.fc.bias.tolist()
    assert list(weights.read(sources.reader(run), "replay")) == ["rewards"]
    layers = {"Dense_0": {"kernel": np.ones(2)}, "Dense_1": {"kernel": np.ones(2)}}
    assert list(weights.read(sources.reader(save(layers)))) == ["Dense_0/kernel", "Dense_1/kernel"]
    with pytest.raises(StateMismatch, match="'actor', 'critic'"):
        weights.read(sources.reader(save({"actor": Net(), "critic": Net()})))
    with pytest.raises(StateMismatch, match="no arrays"):
        weights.read(sources.reader(save({"step": 1})))


def test_load_policy(save):
    import gymnasium

    model = Net(hidden=5)
    run = save({"model": model}, config={"hidden": 5, "lr": 0.1})
    policy = load_policy(run, Net, device="cpu")
    assert values(policy) == values(model)
    assert not policy.training
    assert load_policy(run, Net, overrides={"inputs": 6}, mismatch="zero").fc.in_features == 6
    assert load_policy(run, functools.partial(Net, hidden=6), mismatch="keep").fc.out_features == 6
    assert values(load_policy(run, lambda args: Net(hidden=args.hidden))) == values(model)

    def build(ob_space, action_space, hidden):
        return Net(ob_space.shape[0], hidden, action_space.n)

    for env in (gymnasium.make("CartPole-v1"), gymnasium.make_vec("CartPole-v1", 3)):
        assert values(load_policy(run, build, env=env)) == values(model)
    with pytest.raises(TypeError, match=r"ob_space.*env="):
        load_policy(run, build)


def test_load_policy_makes_real_spaces_from_placeholders(tmp_path):
    from gymnasium import spaces

    box = spaces.Box(-1, np.array([1, np.inf], "f"))
    observed = spaces.Dict(box=box, more=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]))
    config = {"observation_space": observed, "action_space": spaces.Discrete(3, start=1)}
    torch.save({"state_dict": Net().state_dict(), "args": config}, tmp_path / "old.pt")
    seen = {}
    load_policy(tmp_path / "old.pt", lambda **given: seen.update(given) or Net())
    assert seen == config


def test_the_format_chooses_between_online_and_target(samples):
    folders = [path.parent for path in samples.glob("dopamine/**/sentinel_checkpoint_complete.*")]
    whole = [folder for folder in folders if list(folder.glob("tf_ckpt-*.data-*"))]
    online = weights.read(sources.reader(whole[0]))
    target = {name: np.zeros_like(array) for name, array in online.items()}
    load_weights(target, whole[0])
    stored = rlstash.open(whole[0]).arrays("weights")
    np.testing.assert_equal(target, {name: stored[f"Online/{name}"] for name in target})


def test_load_policy_says_where_a_built_model_and_its_arguments_go(save):
    run = save({"model": Net()})
    with pytest.raises(TypeError, match=r"this Net is built already.*load_weights"):
        load_policy(run, Net())
    with pytest.raises(TypeError, match=r"'hidden'.*overrides="):
        load_policy(run, Net, hidden=8)


def test_extra_state_is_one_weight_in_a_process_without_torch(tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"w": np.ones(2), "_extra_state": {"mean": np.full(2, 3.0)}})
    code = """
        own = {"w": np.zeros(2), "_extra_state": {"mean": np.zeros(2)}}
        print(rlstash.load_weights(own, sys.argv[1]).target["_extra_state"], "torch" in sys.modules)
    """
    assert processes.run(code, tmp_path) == ["{'mean': array([3., 3.])} False"]
