"""Accelerators: which ones this machine has, and copies to and from them."""

import contextlib
import re
import threading
from typing import Any

import numpy as np
import torch

from rlstash.tree import memory
from rlstash.tree.spans import Stretch, blocks

_CPU = torch.device("cpu")
_scratch = threading.local()


def count(kind: str) -> int:
    """Return how many devices of a kind, such as "cuda", there are. It starts none."""
    if kind == "mps":
        return int(torch.backends.mps.is_available())
    backend: Any = getattr(torch, kind, None)
    return int(backend.device_count()) if hasattr(backend, "device_count") else 0


def has_started(kind: str) -> bool:
    backend: Any = getattr(torch, kind, None)
    return hasattr(backend, "is_initialized") and bool(backend.is_initialized())


def is_missing(name: str) -> bool:
    """Say whether the text names an accelerator that this machine lacks."""
    found = re.fullmatch(r"(cuda|mps|xpu)(?::(\d{1,3}))?", name)
    return found is not None and int(found[2] or 0) >= count(found[1])


def stored_device(name: str) -> Any:
    """Return the stored device, or the CPU if this machine lacks it."""
    if name == "cpu":
        return _CPU
    try:
        device = torch.device(name)
    except RuntimeError:  # this torch does not know the kind
        return _CPU
    return device if (device.index or 0) < count(device.type) else _CPU


def wait_for(device: Any) -> None:
    """Wait for all of a device's streams. A copy waits only for the current one. MPS has no other."""
    if device.type != "cpu" and has_started(device.type):
        synchronize = getattr(getattr(torch, device.type), "synchronize", None)
        if synchronize is not None:
            synchronize(device)


def scratch(size: int) -> np.ndarray:
    """Return this thread's buffer, which is pinned where CUDA allows it."""
    if len(getattr(_scratch, "bytes", ())) < size:
        size_to_keep = max(size, memory.WINDOW)
        try:
            buffer = torch.empty(size_to_keep, dtype=torch.uint8, device=_CPU, pin_memory=has_started("cuda"))
            _scratch.bytes = buffer.numpy()
        except RuntimeError:
            _scratch.bytes = np.empty(size_to_keep, np.uint8)
    return np.asarray(_scratch.bytes[:size])


def download(stretches: list[Stretch], host: Any) -> None:
    """Cast and join the stretches on their device, and bring them into the flat tensor `host` with one copy."""
    views = _views(stretches)
    wait_for(views[0].device)
    if not views[0].is_cpu and (len(views) > 1 or views[0].dtype != host.dtype):
        try:
            host.copy_(torch.cat([view.to(host.dtype).reshape(-1) for view in views]))
            return
        except RuntimeError:  # the device is full, or cannot join this dtype; any other fault comes again below
            pass
    for view, share in _shares(views, host):
        share.copy_(view)


def upload(stretches: list[Stretch], host: Any) -> None:
    """Send the flat tensor `host` with one copy, and deal it out to the stretches on their device."""
    views = _views(stretches)
    wait_for(views[0].device)
    source = host
    if len(views) > 1:
        with contextlib.suppress(RuntimeError):  # the device is full, so each gets a copy of its own
            source = views[0].new_empty(host.shape).copy_(host)
    for view, share in _shares(views, source):
        write(view, share)
    wait_for(views[0].device)  # so that other streams see it


def write(tensor: Any, values: Any) -> None:
    """Fill a detached tensor. One that was made under `inference_mode` can be written only there."""
    if tensor.is_inference():
        with torch.inference_mode():
            tensor.copy_(values)
    else:
        tensor.copy_(values)


def _views(stretches: list[Stretch]) -> list[Any]:
    views = []
    for tensor, start, stop, axes in stretches:
        tensor = tensor.detach() if axes is None else tensor.detach().permute(*axes)
        if stop - start == tensor.numel():
            views.append(tensor)
        elif tensor.is_contiguous():
            views.append(tensor.view(-1)[start:stop])
        else:
            views += [tensor[block] for block in blocks(tuple(tensor.shape), start, stop)]
    return views


def _shares(views: list[Any], flat: Any) -> list[tuple[Any, Any]]:
    """Return each view with its share of `flat`, in its own shape."""
    pieces = flat.split([view.numel() for view in views])
    return [(view, piece.view(view.shape)) for view, piece in zip(views, pieces, strict=True)]
