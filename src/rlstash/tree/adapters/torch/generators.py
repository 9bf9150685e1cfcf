"""Random generators: a script's own, and the global one of each device."""

from typing import Any

import torch

from rlstash.errors import InexactWarning, warn
from rlstash.ranks.job import is_in_a_torch_job
from rlstash.tree.adapters.torch import devices
from rlstash.tree.generators import RandomAdapter

_STARTED_ON_FIRST_USE = "cuda", "xpu"


class Generator(RandomAdapter):
    kind = "torch.Generator"
    accepts_dict = True

    def info(self, obj: Any) -> Any:
        return str(obj.device)

    def new(self, cls: Any, info: Any) -> Any:
        return torch.Generator(devices.stored_device(info))

    def get(self, obj: Any) -> Any:
        return {"device": obj.device.type, "state": obj.get_state().numpy()}

    def set(self, obj: Any, state: Any) -> None:
        if state["device"] == obj.device.type:
            obj.set_state(torch.from_numpy(state["state"]))
        else:
            warn(
                f"The state of a {state['device'].upper()} generator was not used, since this one is on "
                f"{obj.device}: its draws will differ.",
                InexactWarning,
            )


def get_global_rng() -> dict[str, Any]:
    state: dict[str, Any] = {"torch": torch.get_rng_state().numpy().tobytes()}
    for kind in filter(devices.has_started, _STARTED_ON_FIRST_USE):
        state[kind] = [each.numpy().tobytes() for each in getattr(torch, kind).get_rng_state_all()]
        if is_in_a_torch_job():
            state[f"{kind}_device"] = getattr(torch, kind).current_device()
    if _has_mps():
        state["mps"] = [torch.mps.get_rng_state().numpy().tobytes()]
    return state


def set_global_rng(state: dict[str, Any]) -> None:
    if "torch" not in state:
        return
    torch.set_rng_state(_byte_tensor(state["torch"]))
    for kind in *_STARTED_ON_FIRST_USE, "mps":
        stored = state.get(kind)
        if stored and (used := _set_states(kind, stored, state.get(f"{kind}_device"))) < len(stored):
            warn(
                f"The checkpoint has the generator state of {len(stored)} {kind.upper()} device(s), but this machine "
                f"has {used}. The rest is unused, so the run will not go on bit for bit.",
                InexactWarning,
            )


def _has_mps() -> bool:
    return devices.count("mps") > 0 and not torch.mps._is_in_bad_fork()  # Metal would crash a forked child


def _set_states(kind: str, stored: list[bytes], ranks_device: int | None) -> int:
    """Set the generators of those devices that can be used, and return their number.

    Args:
        ranks_device: the one that this rank used. A job that is laid over other machines may give it another.
    """
    if kind == "mps":
        if not _has_mps():
            return 0
        torch.mps.set_rng_state(_byte_tensor(stored[0]))
        return 1
    usable = stored[: devices.count(kind)]
    if not usable:
        return 0
    backend = getattr(torch, kind)
    try:
        backend.init()  # until then a state is only queued, and the script's earlier seed would be applied after it
    except RuntimeError:  # the driver fails, or this is a forked child
        return 0
    for index, raw in enumerate(usable):
        backend.set_rng_state(_byte_tensor(raw), index)
    if ranks_device is not None and is_in_a_torch_job():
        backend.set_rng_state(_byte_tensor(stored[ranks_device]), backend.current_device())
    return len(usable)


def _byte_tensor(raw: bytes) -> Any:
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)
