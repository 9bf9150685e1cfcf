"""A `part` means the same in every source and call, and `POOL@NAME` is a source everywhere."""

import pickle
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.numpy
import torch

import rlstash
from rlstash.cli import main
from rlstash.sb3 import Resume
from sb3_runs import small_ppo

SOURCES = ["model.pt", "flat.safetensors", "run", "copied file", "copied run", "pool@whole"]


def network():
    body = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))
    return torch.nn.Sequential(OrderedDict(body=body, head=torch.nn.Linear(2, 2), header=torch.nn.Linear(2, 1)))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return network()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("sources")
    torch.save({"model": model.state_dict()}, folder / "model.pt")
    flat = {f"model.{name}": value.numpy() for name, value in model.state_dict().items()}
    safetensors.numpy.save_file(flat, folder / "flat.safetensors")
    with rlstash.Run(folder / "run") as run:
        run.save(0, {"model": model})
    assert main(["cp", str(folder / "model.pt"), str(folder / "copied file")]) == 0
    assert main(["cp", str(folder / "run"), str(folder / "copied run")]) == 0
    with rlstash.Pool(folder / "pool") as pool:
        pool.add({"model": model}, name="whole")
    return folder


def assert_same(layer, other):
    torch.testing.assert_close(layer.state_dict(), other.state_dict(), rtol=0, atol=0)


def check_every_call(source, part, layer, tmp_path, capsys):
    def blank():
        return torch.nn.Linear(layer.in_features, layer.out_features)

    checkpoint = rlstash.open(source)
    assert sorted(checkpoint.load(part)) == sorted(checkpoint.arrays(part)) == ["bias", "weight"]
    assert_same(checkpoint.restore(blank(), part), layer)
    assert_same(rlstash.load_weights(blank(), source, part=part).target, layer)
    assert_same(rlstash.load_policy(source, blank, part=part), layer)
    with rlstash.Pool(tmp_path / "layers") as pool:
        member = pool.add(source, part=part)
        assert_same(pool.slot(blank()).load(member), layer)
    assert main(["export", source, str(tmp_path / "layer.npz"), "--part", part]) == 0
    assert sorted(np.load(tmp_path / "layer.npz")) == ["bias", "weight"]
    capsys.readouterr()
    assert main(["show", source, "--part", part]) == 0
    assert str(tuple(layer.weight.shape)) in capsys.readouterr().out


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("part", ["model/body/2", "model/body.2", "model.body.2", "/model/body/2/"])
def test_a_submodule_is_a_part_in_every_source_and_call(folder, model, tmp_path, capsys, name, part):
    check_every_call(f"{folder}/{name}", part, model.body[2], tmp_path, capsys)
    assert main(["diff", f"{folder}/{name}", f"{folder}/model.pt", "--part", part]) == 0


@pytest.mark.parametrize("name", ["model.zip", "copied zip", "run", "pool@zip"])
def test_a_layer_of_an_sb3_policy_is_a_part_in_every_source_and_call(tmp_path, capsys, name):
    model = small_ppo()
    with rlstash.Run(tmp_path / "run") as run:
        model.learn(0, Resume(run))
    model.save(tmp_path / "model.zip")
    assert main(["cp", str(tmp_path / "model.zip"), str(tmp_path / "copied zip")]) == 0
    with rlstash.Pool(tmp_path / "pool") as pool:
        pool.add(tmp_path / "model.zip", name="zip")
    source = f"{tmp_path}/{name}"
    part = "action_net" if name == "pool@zip" else "policy/action_net"  # a member's paths start at what was added
    check_every_call(source, part, model.policy.action_net, tmp_path, capsys)
    assert main(["diff", source, str(tmp_path / "model.zip"), "--part", part, "--part", "policy.action_net"]) == 0


@pytest.mark.parametrize("name", ["run", "copied file", "copied run"])
def test_a_follower_has_the_same_parts(folder, model, name):
    with rlstash.follow(folder / name) as follower:
        assert_same(follower.poll().restore(torch.nn.Linear(2, 2), "model/head"), model.head)


@pytest.mark.parametrize("name", SOURCES)
def test_a_part_is_whole_words_and_may_be_one_array(folder, model, name):
    checkpoint = rlstash.open(f"{folder}/{name}")
    assert sorted(checkpoint.load("model/head")) == ["bias", "weight"]  # and nothing of "header"
    assert sorted(checkpoint.load("model/body")) == ["0.bias", "0.weight", "2.bias", "2.weight"]
    assert checkpoint.load("model/head/bias").tolist() == model.head.bias.tolist()
    for part in ("model/hea", "model/head/bias/0", "head"):
        with pytest.raises(rlstash.StateMismatch, match=f"no part '{part}'"):
            checkpoint.load(part)


class Moments:
    def __init__(self, value):
        self.mean, self.count = np.full(2, value), value


def training_state(value):
    return {"scale": torch.full((2,), value), "moments": Moments(value), "pair": (torch.full((1,), value), value)}


@pytest.mark.parametrize("source", ["old.pt", "copy", "copy of the copy"])
def test_a_file_fills_tensors_and_objects_in_place_also_after_cp(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    torch.save(training_state(1.0), "old.pt")
    assert main(["cp", "old.pt", "copy"]) == main(["cp", "copy", "copy of the copy"]) == 0
    state = training_state(0.0)
    for part in ("scale", "moments"):
        assert rlstash.open(source).restore(state[part], part) is state[part]
    assert (state["scale"].tolist(), state["moments"].mean.tolist()) == ([1, 1], [1, 1])

    state = training_state(0.0)
    scale = state["scale"]
    with rlstash.Run("run", global_rng=False) as run:
        state, _ = run.resume(state, warm_start=source)
    assert state["scale"] is scale
    assert (scale.tolist(), state["moments"].count, state["pair"]) == ([1, 1], 1, (torch.ones(1), 1))


def test_a_copy_of_a_run_gives_back_the_types_that_were_saved(tmp_path):
    with rlstash.Run(tmp_path / "run") as run:
        run.save(0, {"scale": np.ones(2, "f4"), "__type__": "mine"})
    assert main(["cp", str(tmp_path / "run"), str(tmp_path / "copy")]) == 0
    state = rlstash.open(tmp_path / "copy").restore({"scale": torch.zeros(2), "__type__": ""})
    assert (type(state["scale"]), state["__type__"]) == (np.ndarray, "mine")


def normalised(scale):
    head = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
    head.register_buffer("scale", torch.tensor([scale]), persistent=False)
    head.updates = scale
    return head


@pytest.mark.parametrize("part", ["model/heads/0", "model.heads.0"])
def test_a_restored_submodule_gets_its_modes_buffers_and_attributes(tmp_path, part):
    model = torch.nn.ModuleDict({"heads": torch.nn.ModuleList([normalised(1.0), normalised(2.0)])})
    model.heads[0][1].eval()
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"model": model})
    head = normalised(0.0).eval()
    scale = head.scale
    assert rlstash.open(tmp_path).restore(head, part) is head
    assert_same(head, model.heads[0])
    assert [module.training for module in head.modules()] == [True, True, False]
    assert (head.scale is scale, head.scale.item(), head.updates) == (True, 1.0, 1.0)
    assert sorted(rlstash.open(tmp_path).restore({}, part)) == ["0.bias", "0.weight"]


def test_a_live_value_has_the_same_parts(model, tmp_path):
    target = rlstash.load_weights(torch.nn.Linear(2, 2), {"model": model}, part="model/head").target
    assert_same(target, model.head)
    with rlstash.Pool(tmp_path) as pool:
        member = pool.add({"model": model}, part="model/head")
        assert_same(pool.slot(torch.nn.Linear(2, 2)).load(member), model.head)


def test_an_exact_path_comes_first_and_a_number_is_not_split(tmp_path):
    state = {"a": 1, "a.b": 2, "c.d": {"e": 3}, "rates": {0.5: 4}, "f.g": 5, "f/g": 6}
    (tmp_path / "file").write_bytes(pickle.dumps(state))
    with rlstash.Run(tmp_path / "run") as run:
        run.save(0, state)
    for checkpoint in (rlstash.open(tmp_path / "file"), rlstash.open(tmp_path / "run")):
        found = [checkpoint.load(part) for part in ("a", "a.b", "c/d/e", "rates/0.5", "f")]
        assert found == [1, 2, 3, 4, {"g": 5, "g'": 6}]
        with pytest.raises(KeyError):
            checkpoint.load("rates/0")


@pytest.mark.parametrize("name", ["main", "12", "best", "latest", "me@lab", "a/b", "trailing/", "é [1]"])
def test_a_member_is_named_after_an_at_sign(tmp_path, name):
    location = tmp_path / "league@home"
    with rlstash.Pool(location) as pool:
        pool.add({"w": np.zeros(2)}, name="other")
        pool.add({"w": np.ones(2)}, name=name, meta={"elo": 3})
    source = f"{location}@{name}"
    (listed,) = rlstash.checkpoints(source)
    for checkpoint in (rlstash.open(source), rlstash.open(location, name), listed, pickle.loads(pickle.dumps(listed))):
        assert (checkpoint.load()["w"].tolist(), checkpoint.config.elo) == ([1, 1], 3)
    assert rlstash.load_weights({"w": np.zeros(2)}, source).target["w"].tolist() == [1, 1]
    with rlstash.Run(tmp_path / "run") as run:
        state, start = run.resume({"w": np.zeros(2)}, warm_start=source)
    assert (state["w"].tolist(), start) == ([1, 1], 0)
    with rlstash.Pool(tmp_path / "second") as second:
        assert rlstash.open(second.add(source)).load()["w"].tolist() == [1, 1]
    with pytest.raises(ValueError, match="is a pool's member"):
        rlstash.follow(source)


def test_a_pool_may_end_in_the_slash_that_a_shell_adds(folder, model):
    assert rlstash.open(f"{folder}/pool/@whole").load("model/head/bias").tolist() == model.head.bias.tolist()
    assert main(["diff", f"{folder}/pool/@whole", f"{folder}/pool@whole"]) == 0


def test_a_pool_without_a_member_says_how_to_name_one(folder):
    with pytest.raises(rlstash.UnsupportedFormat, match="pool@NAME"):
        rlstash.open(folder / "pool")
    with pytest.raises(rlstash.CheckpointNotFound, match="Did you mean 'whole'"):
        rlstash.open(f"{folder}/pool@hole")
