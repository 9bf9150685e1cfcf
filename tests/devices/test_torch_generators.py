"""The global generators of CUDA, XPU and MPS."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from killed_programs import Launcher
from rlstash import InexactWarning, tree
from stand_in_gpu import StandInGpu
from tree_helpers import Stored

PROGRAM = Path(__file__).parent / "programs" / "torch_training.py"


@pytest.mark.parametrize("where", ["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_killed_run_on_cuda_resumes_exactly(tmp_path, where):
    with Launcher(["torch", "torch._dynamo"]) as launcher:
        launcher.assert_exact(tmp_path, PROGRAM, where, kills=[3])


def test_a_state_restored_before_first_use_outlasts_the_seed():
    with StandInGpu():
        torch.rand(1, device="cuda:1")
        stored = Stored(tree.global_rng())
        expected = torch.rand(3, device="cuda:1").tolist()
    with StandInGpu():
        torch.manual_seed(5)
        stored.restore(tree.global_rng())
        assert torch.rand(3, device="cuda:1").tolist() == expected


def test_a_run_that_never_used_cuda_does_not_start_it(stand_in):
    Stored(tree.global_rng()).restore(tree.global_rng())
    assert not torch.cuda.is_initialized()


def test_a_driver_that_fails_is_a_warning(stand_in):
    def fail():
        raise RuntimeError("no driver")

    stand_in.init()
    stored = Stored(tree.global_rng())
    torch.cuda.init = fail  # the stand-in puts torch's own back
    with pytest.warns(InexactWarning, match="2 CUDA device.*has 0"):
        stored.restore(tree.global_rng())


@pytest.mark.parametrize("kind", ["xpu", "mps"])
def test_other_accelerators(monkeypatch, kind):
    generator = torch.Generator()
    backend = SimpleNamespace(
        init=lambda: None,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        _is_in_bad_fork=lambda: False,
        get_rng_state=generator.get_state,
        get_rng_state_all=lambda: [generator.get_state()],
        set_rng_state=lambda state, index=0: generator.set_state(state),
    )
    monkeypatch.setattr(torch, kind, backend, raising=False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: kind == "mps")
    stored = Stored(tree.global_rng())
    expected = torch.rand(3, generator=generator)
    stored.restore(tree.global_rng())
    assert torch.equal(torch.rand(3, generator=generator), expected)

    backend.device_count = lambda: 0
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.warns(InexactWarning, match=f"1 {kind.upper()} device"):
        stored.restore(tree.global_rng())
