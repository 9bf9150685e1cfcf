"""Random generators: a script's own, and the global one of each device."""

from typing import Any

import torch

from rlstash.errors import InexactWarning, warn
from rlstash.tree.adapters.torch.tensors import stored_device
from rlstash.tree.generators import RandomAdapter


class Generator(RandomAdapter):
    kind = "torch.Generator"
    accepts_dict = True

    def info(self, obj: Any) -> Any:
        return str(obj.device)

    def new(self, cls: Any, info: Any) -> Any:
        return torch.Generator(stored_device(info))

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
    if torch.cuda.is_initialized():
        state["cuda"] = [each.numpy().tobytes() for each in torch.cuda.get_rng_state_all()]
    return state


def set_global_rng(state: dict[str, Any]) -> None:
    if "torch" not in state:
        return
    torch.set_rng_state(_byte_tensor(state["torch"]))
    stored = state.get("cuda", [])
    devices = torch.cuda.device_count() if stored else 0
    for index, raw in enumerate(stored[:devices]):
        torch.cuda.set_rng_state(_byte_tensor(raw), index)
    if len(stored) > devices:
        warn(
            f"The checkpoint has the generator state of {len(stored)} CUDA device(s), but this machine has "
            f"{devices}. The rest is unused, so the run will not go on bit for bit.",
            InexactWarning,
        )


def _byte_tensor(raw: bytes) -> Any:
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)
