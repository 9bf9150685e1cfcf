"""DTensors and `fully_shard` in real jobs. A job costs seconds, so each runs many checks."""

import abc
import itertools
import shutil
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import rlstash
from jobs import torch_job
from rlstash import tree


class Policy(nn.Module):
    """Its shards are uneven, and some are empty. `head` is tied to `embed`."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 8)
        self.body = nn.Sequential(nn.Linear(8, 14), nn.Tanh(), nn.Linear(14, 8))
        self.head = nn.Linear(8, 5, bias=False)
        self.head.weight = self.embed.weight
        self.value = nn.Linear(8, 1)
        self.register_buffer("scale", torch.ones(()))
        self.calls = 0

    def forward(self, tokens):
        self.calls += 1
        features = self.body(self.embed(tokens))
        return self.head(features) * self.scale + self.value(features)


def build(layout, seed):
    torch.manual_seed(seed)
    model = Policy()
    size = dist.get_world_size() if dist.is_initialized() else 1
    options = {"mesh": init_device_mesh("cpu", (size,))} if layout in ("fsdp", "bf16") else {}
    if layout == "bf16":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if layout == "hsdp":
        options["mesh"] = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("copies", "shards"))
    if layout == "fsdp over tp":
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model.body, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        options["mesh"] = mesh["dp"]
    if layout != "plain":
        fully_shard(model.body, **options)
        fully_shard(model, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    return {"model": model, "optimizer": optimizer, "average": None}


def learn(state, step):
    model, optimizer = state["model"], state["optimizer"]
    tokens = (torch.arange(6) * (step + 1)) % 5
    optimizer.zero_grad()
    (model(tokens).float() - torch.rand(())).square().mean().backward()
    optimizer.step()
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    state["average"] = state["average"] or {name: weight.clone() for name, weight in weights.items()}
    for name, weight in weights.items():
        state["average"][name].lerp_(weight, 0.1)
    with torch.no_grad():
        model.scale *= 0.99
        model(tokens)  # a rollout, which leaves the root's parameters gathered


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().numpy().copy()


def values_of(state):
    """Gather everything, after checking that moments, gradients and averages lie as their parameters do."""
    model = state["model"]
    weights = model.state_dict(keep_vars=True)
    values = {"scale": whole(model.scale), "calls": model.calls}
    for name, weight in model.named_parameters():
        moments = state["optimizer"].state[weight]
        assert weights[name] is weight
        assert type(moments["step"]) is torch.Tensor
        alike = {"grad": weight.grad, "average": state["average"][name], **moments}
        for kind, tensor in alike.items():
            if kind != "step":
                assert isinstance(tensor, DTensor) == isinstance(weight, DTensor), (name, kind)
                assert getattr(tensor, "_spec", None) == getattr(weight, "_spec", None) or kind == "average"
            values[f"{name} {kind}"] = whole(tensor)
        values[name] = whole(weight)
    assert model.head.weight is model.embed.weight
    return values


def train(folder, layout, total, seed=0):
    state = build(layout, seed)
    with torch.no_grad():
        state["model"](torch.arange(3))  # so the resume, too, finds gathered parameters
    with rlstash.Run(folder, ranks=dist.is_initialized()) as run:
        for step in run.steps(state, 10, every=1):
            if step == total:
                break
            learn(state, step)
    return values_of(state)


def copied(source, name):
    destination = source.with_name(f"{source.name} {name}")
    if not dist.is_initialized() or dist.get_rank() == 0:
        shutil.copytree(source, destination)
    if dist.is_initialized():
        dist.barrier()
    return destination


def resume_exactly(folder, layout):
    """Return the values that `folder` holds."""
    unbroken = train(folder.with_name(f"{folder.name} unbroken"), layout, 4)
    halfway = train(folder, layout, 2)
    np.testing.assert_equal(train(copied(folder, "resumed"), layout, 4, seed=1), unbroken)
    return halfway


def cut_anew(folder, layout):
    """Return the values after a resume on another number of ranks, and see that training goes on."""
    state = build(layout, seed=2)
    if folder.name == "1":  # only the target can say that a plain tensor is to be sharded
        state["average"] = {name: weight.detach().clone() for name, weight in state["model"].named_parameters()}
    run = rlstash.Run(copied(folder, f"as {layout}"), ranks=dist.is_initialized())
    with warnings.catch_warnings(record=True, action="always", category=rlstash.InexactWarning) as caught, run:
        run.resume(state)
    assert not [each.message for each in caught if "weight" in str(each.message) or "exp_avg" in str(each.message)]
    values = values_of(state)
    learn(state, 2)
    return values


# What each job does.


def on_two(rank, root):
    resume_exactly(root / "bf16", "bf16")
    return {"2": resume_exactly(root / "2", "fsdp"), "1 to 2": cut_anew(root / "1", "fsdp")}


def on_three(rank, root):
    return {"3": resume_exactly(root / "3", "fsdp"), "2 to 3": cut_anew(root / "2", "fsdp")}


def on_four(rank, root):
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    any_placement_goes_into_any_other(root / "placements")
    mesh = init_device_mesh("cpu", (2, 2))
    torch.manual_seed(0)
    with rlstash.Run(root / "replicas", ranks=True) as run:
        run.save(0, {"w": distribute_tensor(torch.rand(1024, 1024), mesh, [Replicate(), Shard(0)])})
    return {
        "hsdp": resume_exactly(root / "hsdp", "hsdp"),
        "tp": resume_exactly(root / "tp", "fsdp over tp"),
        "3 to tp": cut_anew(root / "3", "fsdp over tp"),
        "tp to hsdp": cut_anew(root / "tp", "hsdp"),
    }


def any_placement_goes_into_any_other(folder):
    mesh = init_device_mesh("cpu", (2, 2))
    choices = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2))
    choices += [(_StridedShard(0, split_factor=2), Shard(0)), (_StridedShard(1, split_factor=3), Replicate())]
    values = [torch.arange(rows * 7).reshape(rows, 7).bfloat16() for rows in (1, 11)]

    def spread(values, choices):
        pairs = itertools.product(values, choices)
        return [distribute_tensor(value.clone(), mesh, placements, src_data_rank=None) for value, placements in pairs]

    with rlstash.Run(folder, ranks=True) as run:
        run.save(0, {"all": spread(values, choices)})
    checkpoint = rlstash.open(folder, rank=dist.get_rank())
    for shift in range(len(choices)):
        shifted = choices[shift:] + choices[:shift]
        target = spread(map(torch.zeros_like, values), shifted)
        checkpoint.restore(list(target), "all")
        for restored, expected in zip(target, spread(values, shifted), strict=True):
            assert torch.equal(restored.to_local(), expected.to_local()), restored.placements


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("dtensors")


@pytest.fixture(scope="module")
def values(root):
    found = {"1": train(root / "1", "plain", 2)}
    for work, size in (on_two, 2), (on_three, 3), (on_four, 4):
        found |= torch_job(work, size, root)[-1]
    return found | {"3 to 1": cut_anew(root / "3", "plain")}


@pytest.mark.parametrize("change", ["1 to 2", "2 to 3", "3 to 1", "3 to tp", "tp to hsdp"])
def test_another_layout_gets_the_same_weights_moments_and_gradients(values, change):
    np.testing.assert_equal(values[change], values[change.split()[0]])


@pytest.mark.parametrize("name", ["2", "3", "hsdp", "tp"])
def test_one_process_reads_them_whole(root, values, name):
    data = rlstash.open(root / name).load()
    for index, weight in enumerate(dict(Policy().named_parameters())):
        np.testing.assert_array_equal(data["model"][weight], values[name][weight], strict=True)
        np.testing.assert_array_equal(data["optimizer"]["state"][index]["exp_avg"], values[name][f"{weight} exp_avg"])
    model = rlstash.open(root / name).restore(Policy(), "model")
    assert type(model.head.weight) is nn.Parameter
    assert model.calls == values[name]["calls"]
    np.testing.assert_array_equal(whole(model.head.weight), values[name]["embed.weight"])


def test_replicas_are_stored_once(root, values):
    assert 3 << 20 < sum(pack.stat().st_size for pack in (root / "replicas" / "packs").iterdir()) < 5 << 20


# Other things that a state holds beside a model, all in one job of two ranks.


def again(folder, make, change):
    """Return a state that training has changed, and a fresh one that has resumed from it."""
    states = make(0), make(1)
    with rlstash.Run(folder, ranks=True) as run:
        run.resume(states[0])
        change(states[0])
        run.save(1, states[0])
    with rlstash.Run(folder, ranks=True) as run:
        run.resume(states[1])
    return states


def rows(seed, mesh, shape=(5, 3)):
    torch.manual_seed(seed)
    return distribute_tensor(torch.rand(shape), mesh, [Shard(0)])


def same(one, other):
    return one._spec == other._spec and torch.equal(one.to_local(), other.to_local())


def a_save_leaves_gathered_parameters_alone(folder, mesh):
    model = fully_shard(nn.LSTM(3, 5), mesh=mesh)
    model.unshard()
    gathered = model.weight_hh_l0
    with rlstash.Run(folder, ranks=True) as run:
        run.save(0, {"model": model})
    assert model.weight_hh_l0 is gathered
    if dist.get_rank() == 0:  # alone, so a collective would hang
        with torch.no_grad():
            model(torch.ones(2, 3))
    expected = whole(gathered.clone())
    model.reshard()
    with pytest.raises(rlstash.UnsupportedState, match="freed"):
        tree.capture(gathered)
    fresh = fully_shard(nn.LSTM(3, 5), mesh=mesh)
    with rlstash.Run(folder, ranks=True) as run:
        run.resume({"model": fresh})
    np.testing.assert_array_equal(whole(fresh.weight_hh_l0), expected)


def unreduced_gradients_are_named(folder, mesh):
    model = fully_shard(nn.Linear(3, 4), mesh=mesh)
    model.set_requires_gradient_sync(False)
    model(torch.ones(2, 3)).sum().backward()
    with pytest.warns(rlstash.InexactWarning, match="yet to reduce"), rlstash.Run(folder, ranks=True) as run:
        run.save(0, {"model": model})


def writes_beside_gathered_parameters_are_named(folder, mesh):
    for name in "shards", "gathered":
        model = fully_shard(nn.Linear(3, 5), mesh=mesh)
        shards = list(model.parameters())
        with torch.no_grad(), rlstash.Run(folder / name, ranks=True) as run:
            model.unshard()
            run.save(0, {"model": model})
            for weight in shards if name == "shards" else model.parameters():
                weight.data.add_(1)
            with pytest.warns(rlstash.InexactWarning, match=r"'model' uses gathered.*reshard\(\)"):
                run.save(1, {"model": model})


class Abstract(Policy, abc.ABC):
    pass


def wrappers_inside_come_and_go(folder, mesh):
    """FSDP's own attributes have other names in each process. A plain model, which lacks them, shows any that leaks."""

    def compiled(layer):
        return torch.compile(layer, backend="eager")

    def make(seed, wrap):
        torch.manual_seed(seed)
        model = Abstract()
        model.body.calls = seed
        model.body = fully_shard(wrap(model.body), mesh=mesh)
        return fully_shard(model, mesh=mesh)

    wraps = [lambda layer: layer, checkpoint_wrapper, compiled, lambda layer: checkpoint_wrapper(compiled(layer))]
    for index, wrap in enumerate(wraps):
        saved = make(7, wrap).eval()
        with rlstash.Run(folder / str(index), ranks=True) as run:
            run.save(0, {"model": saved})
        plain = Abstract()
        for model in plain, make(1, wrap), make(1, wraps[index - 1]):
            with rlstash.Run(folder / str(index), ranks=True) as run:
                run.resume({"model": model})
            np.testing.assert_equal(list(map(whole, model.parameters())), list(map(whole, saved.parameters())))
            assert model.body.calls == 7
            assert not any(module.training for module in model.modules())


def the_older_fsdp_resumes_on_as_many_ranks(folder, mesh):
    def make(seed, options):
        torch.manual_seed(seed)
        model = FullyShardedDataParallel(Policy(), device_id=torch.device("cpu"), **options)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def change(state):
        state["optimizer"].zero_grad()
        state["model"](torch.arange(3) + dist.get_rank()).square().sum().backward()
        state["optimizer"].step()

    for index, options in enumerate([{}, {"use_orig_params": True}, {"sharding_strategy": ShardingStrategy.NO_SHARD}]):
        saved, resumed = again(folder / str(index), lambda seed, options=options: make(seed, options), change)
        change(saved)
        change(resumed)
        torch.testing.assert_close(resumed["model"].state_dict(), saved["model"].state_dict(), rtol=0, atol=0)


def aliases_come_back_as_training_left_them(folder, mesh):
    def make(seed):
        weight = rows(seed, mesh)
        names = {"alias": weight.detach(), "local": weight.to_local(), "best": weight.detach(), "late": None}
        return {"weight": weight, "other": rows(seed + 2, mesh), **names}

    def change(state):
        state.update(best=state["weight"].clone(), late=state["weight"].detach())
        state["weight"].add_(1)

    saved, resumed = again(folder, make, change)
    for state in saved, resumed:
        state["weight"].mul_(2)
    assert all(same(saved[name], resumed[name]) for name in ("weight", "other", "alias", "best", "late"))
    assert torch.equal(saved["local"], resumed["local"])


def shares_of_a_result_stay_shares(folder, mesh):
    def change(state):
        state["total"] = DTensor.from_local(torch.full((3,), 1.0 + dist.get_rank()), mesh, [Partial()])
        state["norm"] = torch.linalg.vector_norm(state["weight"])
        state["mean"] = state["weight"][:4].redistribute(mesh, [Shard(0)]).mean()

    def make(seed):
        return {"weight": rows(seed, mesh), "total": rows(seed, mesh, (3,)), "norm": None, "mean": torch.zeros(())}

    saved, resumed = again(folder, make, change)
    assert all(same(saved[name], resumed[name]) for name in saved)
    for name in "total", "norm", "mean":
        torch.testing.assert_close(rlstash.open(folder).restore(None, name), saved[name].full_tensor())


def results_of_collectives_are_plain_tensors(folder, mesh):
    def gathered(seed):
        whole_rows = rows(seed, mesh, (4, 3)).redistribute(mesh, [Replicate()], async_op=True).to_local()
        assert type(whole_rows).__name__ == "AsyncCollectiveTensor"
        return whole_rows

    def make(seed):
        return {"kept": gathered(seed), "replaced": gathered(seed + 2), "late": None}

    saved, resumed = again(folder, make, lambda state: state.update(replaced=gathered(4), late=gathered(5)))
    for name, seed in ("kept", 0), ("replaced", 4), ("late", 5):
        assert torch.equal(saved[name], resumed[name])
        np.testing.assert_array_equal(rlstash.open(folder).load(name), whole(rows(seed, mesh, (4, 3))))


class Agent:
    def __init__(self, seed, mesh):
        torch.manual_seed(seed)
        self.mesh, self.group = mesh, mesh.get_group()
        self.model = fully_shard(nn.Linear(256, 256), mesh=mesh)
        self.target = fully_shard(nn.Linear(256, 256), mesh=mesh).requires_grad_(False)
        self.optimizer = torch.optim.NAdam(self.model.parameters())

    def learn(self):
        inputs = torch.rand(2, 256)
        (self.model(inputs) - self.target(inputs)).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            self.target.reshard()
            self.target.weight.lerp_(self.model.weight, 0.5)


class AgentWithMethods(Agent):
    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def agents_with_meshes_and_target_networks(folder, mesh):
    for cls in Agent, AgentWithMethods:
        states = again(
            folder / cls.__name__, lambda seed, cls=cls: {"agent": cls(seed, mesh)}, lambda s: s["agent"].learn()
        )
        for state in states:
            torch.manual_seed(5)
            state["agent"].learn()
        assert same(states[0]["agent"].target.weight, states[1]["agent"].target.weight)
        blobs = tree.checked_capture(states[0], tree.FreshState()).blobs
        assert sum(blob.data.nbytes for blob in blobs) < 4.5 * 128 * 256 * 4  # two models and two moments, each once


def a_loop_finds_them_among_its_variables(folder, mesh):
    def script(folder, total, seed):
        torch.manual_seed(7)
        reference = fully_shard(nn.Linear(3, 5), mesh=mesh)
        fixed, summed = rows(0, mesh), rows(1, mesh)
        torch.manual_seed(seed)
        model = fully_shard(nn.Linear(3, 5), mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters())
        group = mesh.get_group()
        history = []
        with rlstash.Run(folder, ranks=True) as run:
            for step in run.loop(range(20), every=5):
                if step == total:
                    break
                inputs = torch.rand(2, 3)
                with torch.no_grad():
                    wanted = reference(inputs)
                optimizer.zero_grad()
                (model(inputs) - wanted).square().sum().backward()
                norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                summed.add_(fixed * model.weight.detach())
                history.append(summed.clone())
                dist.all_reduce(torch.ones(mesh.size()), group=group)
        return [whole(each) for each in (*history, norm)]

    unbroken = script(folder / "unbroken", 14, 0)
    script(folder / "broken", 11, 0)
    np.testing.assert_equal(script(folder / "broken", 14, 1), unbroken)


def a_rank_outside_the_mesh_holds_nothing(folder, mesh):
    first = torch.distributed.DeviceMesh("cpu", [0])
    saved, resumed = again(folder, lambda seed: {"weight": rows(seed, first)}, lambda state: None)
    assert same(saved["weight"], resumed["weight"])
    assert rlstash.open(folder, rank=1).load("weight").shape == (5, 3)


def one_with_no_relative_comes_back_whole_and_says_so(folder, mesh):
    with pytest.warns(rlstash.InexactWarning, match="'late' was sharded"):
        saved, resumed = again(folder, lambda _: {"late": None}, lambda state: state.update(late=rows(0, mesh)))
    assert torch.equal(resumed["late"], saved["late"].full_tensor())


def what_cannot_be_right_is_refused(folder, mesh):
    from torch.distributed._shard import sharded_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec

    with pytest.raises(rlstash.UnsupportedState, match="Cut it as"):
        tree.capture(DTensor.from_local(torch.ones(1 + 3 * dist.get_rank()), mesh, [Shard(0)], shape=(5,), stride=(1,)))
    old_kind = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4)
    with pytest.raises(rlstash.UnsupportedState, match="ShardedTensor lies on several ranks"):
        tree.capture(old_kind)


CASES = [
    a_save_leaves_gathered_parameters_alone,
    unreduced_gradients_are_named,
    writes_beside_gathered_parameters_are_named,
    wrappers_inside_come_and_go,
    the_older_fsdp_resumes_on_as_many_ranks,
    aliases_come_back_as_training_left_them,
    shares_of_a_result_stay_shares,
    results_of_collectives_are_plain_tensors,
    agents_with_meshes_and_target_networks,
    a_loop_finds_them_among_its_variables,
    a_rank_outside_the_mesh_holds_nothing,
    one_with_no_relative_comes_back_whole_and_says_so,
    what_cannot_be_right_is_refused,
]


def all_cases(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    for case in CASES:
        case(folder / case.__name__, mesh)


def test_what_else_a_state_may_hold(tmp_path):
    torch_job(all_cases, 2, tmp_path)
