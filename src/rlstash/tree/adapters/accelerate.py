"""accelerate's optimizer, which holds objects that describe the process and that all of accelerate shares."""

from rlstash.tree.adapter import Adapter
from rlstash.tree.adapters import is_a
from rlstash.tree.adapters.torch.optimizers import Optimizer


def adapter_for(cls: type) -> Adapter | None:
    if not is_a(cls, "accelerate", "AcceleratedOptimizer"):
        return None
    adapter = Optimizer(cls)
    adapter.skip |= {"accelerator_state", "gradient_state"}
    return adapter
