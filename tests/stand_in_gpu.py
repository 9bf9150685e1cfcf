"""Two CUDA devices for a machine that has none. Their tensors lie in host memory, and they exist only inside `with`.

It keeps those of CUDA's rules that a checkpointer can break: NumPy cannot see a device's memory, devices do not mix,
each has its own generator, a seed given before first use is applied last, and a copy does not wait for a side stream.
"""

import contextlib
import re
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
DEVICES = [torch.device("cuda", index) for index in range(2)]
_DRAWS = re.compile("rand|normal|uniform|dropout|multinomial|bernoulli")
_PATCHED = (
    "init is_initialized device_count get_device_name synchronize manual_seed_all get_rng_state_all set_rng_state"
)


class StandInGpu(TorchFunctionMode):
    """`downloads` and `uploads` have each copy's size, and `allocations` each new storage's device and size.

    `most_added` is the most bytes of those storages that were alive at once.
    """

    def __init__(self):
        super().__init__()
        self.downloads = []
        self.uploads = []
        self.allocations = []
        self.most_added = 0
        self.side_stream = []  # functions that run only once the device is waited for
        self.is_full = False
        self._homes = {}  # by storage
        self._added = {}  # the sizes of those in `allocations`, by storage
        self._has_started = False
        self._seed = 0
        self._states = {}
        self._patches = contextlib.ExitStack()

    def __enter__(self):
        for name in _PATCHED.split():
            self._patches.enter_context(mock.patch.object(torch.cuda, name, getattr(self, name)))
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._patches.close()

    def forget_counts(self):
        del self.downloads[:], self.uploads[:], self.allocations[:]
        self._added, self.most_added = {}, 0

    # What stands in for torch.cuda's functions.

    def init(self):
        if not self._has_started:
            self._has_started = True
            self.manual_seed_all(self._seed)

    def is_initialized(self):
        return self._has_started

    def device_count(self):
        return len(DEVICES)

    def get_device_name(self):
        return "stand-in"

    def synchronize(self, device=None):
        while self.side_stream:
            self.side_stream.pop(0)()

    def manual_seed_all(self, seed):
        self._seed = seed
        self._states = {device: torch.Generator().manual_seed(seed + 1).get_state() for device in DEVICES}

    def get_rng_state_all(self):
        self.init()
        return [self._states[device] for device in DEVICES]

    def set_rng_state(self, state, index):
        self._states[DEVICES[index]] = state.clone()

    # Tensors.

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__name__
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu", "cuda"):
            return self._move(name, args[0], args[1:], kwargs)
        if name == "copy_":
            self._count(self._home(args[1]), self._home(args[0]), args[0].nbytes)
            return func(*args, **kwargs)
        if name in ("_parse_to", "device", "_has_compatible_shallow_copy_type") or name == "__set__":
            return func(*args, **kwargs)
        device = self._device_of_call(name, args, kwargs)
        if device != CPU and name in ("numpy", "__array__"):
            raise TypeError(f"NumPy cannot see a tensor on {device}")
        if kwargs.pop("pin_memory", False) and device != CPU:
            raise RuntimeError("only CPU tensors can be pinned")
        with self._generator_of(device if _DRAWS.search(name) else CPU):
            result = func(*args, **kwargs)
        for tensor in _tensors([result]):
            self._put(tensor, device)
        return result

    def _attribute(self, getter, tensor):
        device = self._home(tensor)
        known = {"device": device, "is_cpu": False, "is_cuda": True} if device != CPU else {}
        if getter.__self__.__name__ in known:
            return known[getter.__self__.__name__]
        value = getter(tensor)
        return self._put(value, device) if isinstance(value, torch.Tensor) else value  # autograd makes `grad` unseen

    def _move(self, name, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs) if name == "to" else (name, None)
        source = self._home(tensor)
        device = source if device is None else _with_index(device)
        self._count(source, device, tensor.nbytes)
        return self._put(tensor.to(dtype or tensor.dtype, copy=copy or device != source), device)

    def _device_of_call(self, name, args, kwargs):
        if kwargs.get("device") is not None:
            device = _with_index(kwargs["device"])
            kwargs["device"] = CPU
            return device
        tensors = list(_tensors([*args, *kwargs.values()]))
        devices = {self._home(tensor) for tensor in tensors if self._home(tensor) != CPU or _has_axes(tensor)}
        if len(devices) > 1 and name not in ("__getitem__", "_foreach_copy_"):
            raise RuntimeError(f"{name} got tensors on several devices: {devices}")
        return max(devices, key=lambda device: device != CPU, default=CPU)

    @contextlib.contextmanager
    def _generator_of(self, device):
        if device == CPU:
            yield
            return
        self.init()
        own = torch.get_rng_state()
        torch.set_rng_state(self._states[device])
        yield
        self._states[device] = torch.get_rng_state()
        torch.set_rng_state(own)

    def _count(self, source, destination, size):
        if source != destination:
            (self.downloads if destination == CPU else self.uploads).append(size)

    def _home(self, tensor):
        return self._homes.get(StorageWeakRef(_storage(tensor)), CPU)

    def _put(self, tensor, device):
        if device != CPU and self._home(tensor) == CPU:
            if self.is_full:
                raise torch.cuda.OutOfMemoryError("the stand-in is full")
            self.init()
            self._homes[StorageWeakRef(_storage(tensor))] = device
            self.allocations.append((str(device), _storage(tensor).nbytes()))
            self._added = {storage: size for storage, size in self._added.items() if not storage.expired()}
            self._added[StorageWeakRef(_storage(tensor))] = _storage(tensor).nbytes()
            self.most_added = max(self.most_added, sum(self._added.values()))
        return tensor


def _storage(tensor):
    with torch._C.DisableTorchFunctionSubclass():  # a lazy parameter would refuse
        return tensor.untyped_storage()


def _has_axes(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.ndim > 0


def _with_index(device):
    device = torch.device(device)
    return DEVICES[device.index or 0] if device.type == "cuda" else device


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
