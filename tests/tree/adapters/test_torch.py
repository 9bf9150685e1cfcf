import copy
import io
import random
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

from rlstash import InexactWarning, Pool, load_weights, tree
from rlstash.errors import StateMismatch, UnsupportedState
from rlstash.tree import memory
from rlstash.tree.adapters.torch.tensors import Tensors
from tree_helpers import Stored, again


def mlp(hidden=3):
    return nn.Sequential(nn.Linear(2, hidden), nn.BatchNorm1d(hidden), nn.Dropout(0.2), nn.Linear(hidden, 1))


HAS_CPU_SCALER = hasattr(torch.amp, "GradScaler")  # from 2.3


def scaler(**options):
    return torch.amp.GradScaler("cpu", **options) if HAS_CPU_SCALER else torch.cuda.amp.GradScaler(enabled=False)


def learner(seed, schedule=None, make=mlp):
    torch.manual_seed(seed)
    model, alpha = make(), torch.zeros((), requires_grad=True)
    optim = torch.optim.Adam([{"params": model.parameters()}, {"params": [alpha], "lr": 0.1}], 0.01)
    return SimpleNamespace(
        optim=optim, model=model, alpha=alpha, schedule=schedule and schedule(optim), rng=tree.global_rng(),
        scaler=scaler(growth_interval=2), data=torch.Generator().manual_seed(seed),
    )  # fmt: skip


def train(state, steps, clear=True):
    for _ in range(steps):
        if clear:
            state.optim.zero_grad()
        loss = (state.model(torch.randn(4, 2, generator=state.data)) + state.alpha - 1).square().mean()
        state.scaler.scale(loss).backward()
        state.scaler.step(state.optim)
        state.scaler.update()
        if state.schedule:
            state.schedule.step()
    return [tensor.tolist() for tensor in (state.alpha, *state.model.state_dict().values())], state.scaler.get_scale()


@pytest.mark.parametrize(
    "schedule",
    [
        None,
        lambda optim: schedules.LambdaLR(optim, lambda step: 0.9**step),
        lambda optim: schedules.MultiStepLR(optim, [2, 6]),
        lambda optim: schedules.OneCycleLR(optim, 0.1, 20),
        lambda optim: schedules.CyclicLR(optim, 0.01, 0.1, 3, cycle_momentum=torch.__version__ >= "2.3"),
        lambda optim: schedules.SequentialLR(optim, [schedules.LinearLR(optim), schedules.StepLR(optim, 1)], [6]),
    ],
)
def test_training_goes_on_bit_for_bit(schedule):
    old = learner(0, schedule)
    train(old, 5)
    stored = Stored(old)
    expected = train(old, 3)
    new = learner(1, schedule)
    group = new.optim.param_groups[0]
    assert train(stored.restore(new), 3) == expected
    assert new.optim.param_groups[0] is group
    assert train(stored.restore(old), 3) == expected


def test_a_frozen_layer_with_its_old_gradient():
    old = learner(0)
    train(old, 1)
    old.model[0].requires_grad_(False)
    stored = Stored(old)
    expected = train(old, 2, clear=False)
    new = stored.restore(learner(1))
    assert len(new.optim.state) == 7
    assert not new.model[0].weight.requires_grad
    assert train(new, 2, clear=False) == expected


def test_load_gives_state_dict_names_and_needs_no_torch():
    state = learner(0)
    train(state, 1)
    stored = Stored(state)
    assert list(stored.load("model")) == list(state.model.state_dict())
    assert list(stored.load("optim")) == ["state", "param_groups"]
    assert np.array_equal(tree.arrays(stored.load())["model/0.weight"], state.model[0].weight.detach())
    code = (
        "import sys, msgspec; from rlstash import tree;"
        "tree.load(msgspec.msgpack.decode(sys.stdin.buffer.read()), lambda requests: None);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], input=msgspec.msgpack.encode(stored.structure), check=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mlp(4), r"'model/0.weight': stored float32 \(3, 2\), but the target has float32 \(4, 2\)"),
        (lambda: mlp().bfloat16(), "stored float32 .* has bfloat16"),
        (lambda: mlp()[:3], r"(?s)groups of \[6, 1\] parameters.*'model/3.weight': in the checkpoint"),
        (lambda: mlp().append(nn.Linear(1, 1)), "'model/4.weight': in the target"),
    ],
)
def test_mismatches_touch_nothing(make, message):
    stored, target = Stored(learner(0)), learner(1, make=make)
    before = target.model[0].weight.clone()
    with pytest.raises(StateMismatch, match=message):
        stored.restore(target)
    assert torch.equal(target.model[0].weight, before)


def test_kinds_must_match():
    model = mlp()
    adam = torch.optim.Adam(model.parameters())
    for stored, target in (
        (adam, torch.optim.SGD(model.parameters(), 0.1)),
        (adam, model),
        (model, adam),
        (model, None),
        (None, model),
        (None, model[0].weight),
        *([(scaler(enabled=False), scaler())] if HAS_CPU_SCALER else []),
    ):
        with pytest.raises(StateMismatch, match="'x'"):
            again(stored, target)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.head, self.memory = mlp(), nn.Linear(2, 3), nn.LSTM(2, 2)
        self.head.weight = self.net[0].weight
        self.register_buffer("noise", torch.randn(2), persistent=False)
        self.register_buffer("scale", None)
        self.steps, self.norm, self.last = 0, SimpleNamespace(mean=np.zeros(2)), None
        self.optim = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def test_what_a_state_dict_leaves_out():
    old, new = Agent(), Agent()
    old.head(torch.ones(2)).sum().backward()
    old.optim.step()
    old.net[2].eval()
    old.steps, old.scale, old.norm.mean[:] = 7, torch.ones(3), 5
    old.last = torch.distributions.Normal(old.head(torch.ones(2)), 1.0)
    again(old, new)
    assert (new.steps, new.norm.mean[0], new.net[2].training, new.training) == (7, 5, False, True)
    assert new.head.weight is new.net[0].weight

    def pick(agent):
        momentum = agent.optim.state[agent.head.bias]["momentum_buffer"]
        return agent.noise, agent.scale, agent.last.mean, momentum, agent.memory(torch.ones(1, 2))[0]

    assert all(map(torch.equal, pick(old), pick(new)))


def test_tied_weights_cannot_take_two_values():
    old = Agent()
    old.head.weight = nn.Parameter(torch.ones(3, 2))
    with pytest.raises(StateMismatch, match="tied"):
        again(old, Agent())


def test_a_handle_inside_a_submodule_names_its_class():
    class Logged(nn.Linear):
        pass

    model = nn.Sequential(Logged(1, 1))
    model[0].lines = io.StringIO()
    with pytest.raises(UnsupportedState, match=r"register\(Logged, skip=\['lines'\]\)"):
        tree.capture({"model": model})
    tree.register(Logged, skip=["lines"])
    assert torch.equal(again(model, nn.Sequential(Logged(1, 1)))[0].weight, model[0].weight)


def test_lazy_modules():
    def make():
        return nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.Linear(3, 1))

    old = learner(0, make=make)
    with pytest.raises(UnsupportedState, match="forward"):
        tree.capture(old)
    train(old, 2)
    stored = Stored(old)
    assert train(old, 2) == train(stored.restore(learner(1, make=make)), 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [lambda model: torch.compile(model, backend="eager"), torch.jit.script])
def test_wrapped_and_plain_models_take_each_others_checkpoints(wrap):
    old, wrapped, new = mlp().eval(), wrap(mlp()), mlp()
    Stored(old).restore(wrapped)
    Stored(wrapped).restore(new)
    assert torch.equal(new[0].weight, old[0].weight)
    assert not new.training


@pytest.mark.parametrize(("was_compiled", "is_compiled"), [(True, False), (False, True), (True, True)])
def test_so_do_models_with_a_compiled_submodule(was_compiled, is_compiled):
    def agent(compiled):
        actor = mlp()
        return actor, nn.ModuleDict({"actor": torch.compile(actor, backend="eager") if compiled else actor})

    (old_actor, old), (actor, new) = agent(was_compiled), agent(is_compiled)
    old.eval()
    old_actor.updates = 7  # the fresh one lacks it
    Stored(old).restore(new)
    assert torch.equal(actor[0].weight, old_actor[0].weight)
    assert (actor.updates, actor[2].training) == (7, False)
    _, switched = agent(is_compiled)
    assert new["actor"].training == switched.eval()["actor"].training  # in torch 2.4, a wrapper's own stays True


@pytest.mark.parametrize("was_compiled", [True, False])
def test_a_compiled_submodule_may_be_shared(was_compiled):
    def agent(compiled):
        trunk = torch.compile(nn.Linear(2, 2), backend="eager") if compiled else nn.Linear(2, 2)
        return nn.ModuleDict({"actor": nn.Sequential(trunk), "critic": nn.Sequential(trunk)})

    old, new = agent(was_compiled), agent(not was_compiled)
    Stored(old).restore(new)
    assert torch.equal(new["critic"][0].weight, old["critic"][0].weight)


@pytest.mark.parametrize("how", ["restore", "load_weights", "slot"])
def test_a_buffer_that_was_made_under_inference_mode(tmp_path, how):
    def normalizer():
        module = nn.Linear(2, 2)
        with torch.inference_mode():
            module.register_buffer("std", torch.rand(2))
        return module

    old, new = normalizer(), normalizer()
    if how == "restore":
        Stored(old).restore(new)
    elif how == "load_weights":
        load_weights(new, old.state_dict())
    else:
        with Pool(tmp_path) as pool:
            slot = pool.slot(new)
            for member in [pool.add(normalizer()), pool.add(old)] * 2:  # the second round comes from its cache
                slot.load(member)
    assert torch.equal(new.std, old.std)
    assert torch.equal(new.weight, old.weight)
    new(torch.ones(2)).sum().backward()


def test_a_whole_model_that_was_made_under_inference_mode():
    old = nn.Linear(2, 2)
    with torch.inference_mode():
        new = nn.Linear(2, 2)
    Stored(old).restore(new)
    assert torch.equal(new.weight, old.weight)


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_a_lazy_layer_beside_an_inference_buffer_can_be_trained():
    old, new = nn.Sequential(nn.Linear(3, 2)), nn.Sequential(nn.LazyLinear(2))
    with torch.inference_mode():
        old.register_buffer("std", torch.rand(2))
        new.register_buffer("std", torch.rand(2))
    load_weights(new, old.state_dict())
    assert torch.equal(new[0].weight, old[0].weight)
    new(torch.ones(3, requires_grad=True)).sum().backward()


def test_a_bare_tensor_that_was_made_under_inference_mode():
    with torch.inference_mode():
        old, new = torch.rand(2), torch.rand(2)
    assert again(old, new) is new
    assert torch.equal(old, new)
    assert load_weights({"obs": new}, {"obs": np.ones(2, "f4")}).target["obs"].tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.bool, torch.complex64, torch.float8_e4m3fn])
@pytest.mark.parametrize(
    "cut", [lambda t: t, lambda t: t[0, 0], lambda t: t.T, lambda t: t[:, ::2], lambda t: t[:0], torch.conj]
)
def test_tensors(dtype, cut):
    tensor = cut(torch.arange(6.0).reshape(2, 3).to(dtype))
    target = cut(torch.zeros(2, 3).to(dtype)).clone().resolve_conj()
    assert again(tensor, target) is target
    for back in target, again(tensor):
        assert (back.dtype, back.shape, back.tolist()) == (dtype, tensor.shape, tensor.tolist())


def test_sparse_gradients():
    old = nn.Embedding(5, 2, sparse=True)
    old(torch.tensor([1, 1, 3])).sum().backward()
    assert torch.equal(again(old, nn.Embedding(5, 2, sparse=True)).weight.grad.to_dense(), old.weight.grad.to_dense())
    with pytest.raises(UnsupportedState, match="to_dense"):
        tree.capture(torch.eye(3).to_sparse())


def test_a_growing_list_of_registered_modules():
    class Policy(nn.Linear):
        pass

    old = {"past": [Policy(2, 2), Policy(2, 2)], "policy": Policy(2, 2)}
    stored = Stored(old)
    with pytest.raises(StateMismatch, match=r"register\(Policy\)"):
        stored.restore({"past": [], "policy": Policy(2, 2)})
    tree.register(Policy)
    new = stored.restore({"past": [], "policy": Policy(2, 2)})
    assert [p.bias.tolist() for p in (*new["past"], new["policy"])] == [
        p.bias.tolist() for p in (*old["past"], old["policy"])
    ]


def test_small_values():
    values = [torch.Size([1, 2]), torch.bfloat16, torch.device("cpu")]
    back = again(values)
    assert (back, type(back[0])) == (values, torch.Size)
    assert again(torch.device("cuda"), torch.device("cpu")).type == "cpu"


def test_a_flat_vector_keeps_its_parameters():
    def make():
        model, flat = nn.Linear(2, 2), torch.randn(6)
        nn.utils.vector_to_parameters(flat, model.parameters())
        return {"flat": flat, "model": model, "numpy": flat.numpy()}

    old, new = make(), make()
    Stored(old).restore(new)
    new["numpy"] += 1
    assert torch.equal(new["model"].bias, old["flat"][4:] + 1)


def test_a_ring_of_tensors():
    buffer = tree.ring({"obs": torch.zeros(4, 2), "count": torch.tensor(9)}, "obs", added="count")
    assert tree.capture(buffer).blobs[0].ring == (4, 9)


def test_state_dicts_and_plain_data_go_into_live_objects():
    old = learner(0)
    train(old, 2)
    bare = {"model": old.model.state_dict(), "optim": old.optim.state_dict()}
    for restore in Stored(bare).restore, lambda target: tree.restore_plain(tree.plain(bare), target):
        new = learner(1)
        restore({"model": new.model, "optim": new.optim})
        assert new.model[0].weight.requires_grad
        assert torch.equal(new.model[0].weight, old.model[0].weight)
        assert torch.equal(new.optim.state[new.alpha]["exp_avg"], old.optim.state[old.alpha]["exp_avg"])


def test_parameters_inside_an_objects_own_state_dict_are_checked_first():
    class Owner:
        def __init__(self, hidden):
            self.net = mlp(hidden)

        def state_dict(self):
            return {"net": self.net.state_dict()}

        def load_state_dict(self, state):
            self.net.load_state_dict(state["net"])

    old = Owner(3)
    assert torch.equal(again(old, Owner(3)).net[0].weight, old.net[0].weight)
    with pytest.raises(StateMismatch, match=r"'x/net/0\.weight'"):
        again(old, Owner(4))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_cuda_checkpoint_loads_without_a_gpu(monkeypatch):
    flags, model = Tensors.flags, mlp()
    with monkeypatch.context() as patch:
        patch.setattr(Tensors, "usual", lambda self, tensor: None)
        patch.setattr(Tensors, "flags", lambda self, tensor: flags(self, tensor) | {"device": "cuda:0"})
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "get_rng_state_all", lambda: [torch.zeros(16, dtype=torch.uint8)])
        stored = Stored([model, torch.ones(2), tree.global_rng()])
    with pytest.warns(InexactWarning, match="generator state of 1 CUDA"):
        back = stored.restore([mlp(), None, tree.global_rng()])
    assert torch.equal(back[0][0].weight, model[0].weight)
    assert back[1].is_cpu


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_device_tensors_pass_through_windows(monkeypatch, device):
    monkeypatch.setattr(memory, "WINDOW", 64)
    tensors = [torch.randn(7, 9).to(device), torch.randn(5, 11).bfloat16().to(device).T, torch.tensor(3, device=device)]
    from_host = Stored([tensor.cpu() for tensor in tensors])
    if device == "cpu":
        monkeypatch.setattr(Tensors, "usual", lambda self, tensor: None)
        monkeypatch.setattr(Tensors, "host", lambda self, tensor: None)
    stored = Stored(tensors)
    assert all(isinstance(blob.data, memory.Window) for blob in stored.blobs)
    for source in stored, from_host:
        target = [torch.zeros_like(tensor) for tensor in tensors]
        source.restore(list(target))
        assert all(map(torch.equal, target, tensors))
    assert all(map(torch.equal, stored.restore([]), tensors))


@pytest.mark.gpu
def test_cuda_training_state():
    model = mlp().cuda()
    twin = copy.deepcopy(model)
    optim = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2, device="cuda")).sum().backward()
    optim.step()
    stored = Stored([model, optim, tree.global_rng()])
    expected = torch.randn(3, device="cuda")
    back = stored.restore([twin, torch.optim.Adam(twin.parameters()), tree.global_rng()])
    assert torch.equal(torch.randn(3, device="cuda"), expected)
    assert torch.equal(back[1].state[twin[0].weight]["exp_avg"], optim.state[model[0].weight]["exp_avg"])


@pytest.mark.parametrize("devices", [0, 2])
def test_the_quick_capture_of_global_generators_is_the_general_one(monkeypatch, devices):
    states = [torch.full((16,), device, dtype=torch.uint8) for device in range(devices)]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: devices > 0)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: states)
    np.random.normal()  # leaves a cached value
    quick, general = tree.capture_global_rng(), tree.capture(tree.global_rng())
    random.random(), np.random.normal(), torch.rand(1)  # training goes on before the structure is asked for
    assert (quick.structure(), quick.blobs) == general


def test_a_slot_names_a_release_that_lacks_its_copy(tmp_path, monkeypatch):
    with Pool(tmp_path) as pool:
        slot = pool.slot(nn.Linear(2, 2))
        members = [pool.add(nn.Linear(2, 2)) for _ in range(2)]
        monkeypatch.delattr(torch, "_foreach_copy_")
        with pytest.raises(UnsupportedState, match="lacks something"):
            list(map(slot.load, members * 2))
