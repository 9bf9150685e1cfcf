"""tensorboardX, whose writer holds no training state."""

from rlstash.tree.adapter import Adapter
from rlstash.tree.general import Code
from rlstash.tree.nodes import class_name


def adapter_for(cls: type) -> Adapter | None:
    return Code() if "tensorboardX.writer:SummaryWriter" in map(class_name, cls.__mro__) else None
