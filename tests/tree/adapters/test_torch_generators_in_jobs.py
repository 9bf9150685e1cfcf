"""The generator of a rank's own GPU, on the stand-in."""

from unittest import mock

import torch

from rlstash import tree
from stand_in_gpu import StandInGpu
from tree_helpers import Stored


def test_a_rank_that_gets_another_gpu_goes_on_with_its_own_draws():
    with mock.patch("torch.distributed.is_initialized", return_value=True):
        with StandInGpu(), mock.patch("torch.cuda.current_device", return_value=1):
            torch.rand(1, device="cuda:1")
            stored = Stored(tree.global_rng())
            expected = torch.rand(3, device="cuda:1").tolist()
        with StandInGpu(), mock.patch("torch.cuda.current_device", return_value=0):
            stored.restore(tree.global_rng())
            assert torch.rand(3, device="cuda:0").tolist() == expected
