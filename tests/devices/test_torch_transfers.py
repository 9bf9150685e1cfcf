"""How tensors cross to and from a GPU."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rlstash
from rlstash import tree
from rlstash.storage import Folder
from rlstash.tree import digests, memory, placement
from rlstash.tree.adapters.torch import devices
from rlstash.tree.adapters.torch.tensors import ARRAYS
from tree_helpers import Stored


def same(left, right):
    pairs = zip(left, right, strict=True)
    return all(a.dtype == b.dtype and a.device == b.device and torch.equal(a, b) for a, b in pairs)


def saved(folder, state):
    with rlstash.Run(folder) as run:
        run.save(0, state)
    return rlstash.open(folder)


def of_every_layout():
    def numbers(*shape):
        return torch.randn(shape, device="cuda") * 100

    return [
        *(numbers(7, 9).to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.complex64)),
        numbers(3, 5) > 0,
        numbers(5, 11).T,
        numbers(6, 8, 10)[1:, ::2, 3:],
        numbers(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        numbers(),
        numbers(0, 3),
        numbers(70, 40),
    ]


@pytest.mark.parametrize("window", [1000, memory.WINDOW])
def test_every_layout_comes_back(gpu, tmp_path, monkeypatch, window):
    tensors = of_every_layout()
    checkpoint = saved(tmp_path, {"all": tensors})
    monkeypatch.setattr(memory, "WINDOW", window)
    target = [tensor.zero_() for tensor in of_every_layout()]
    checkpoint.restore({"all": list(target)})
    assert same(target, tensors)
    assert same(Stored(tensors).restore([]), tensors)
    assert np.array_equal(tree.plain(tensors)[6], tensors[6].cpu().numpy())


def transitions(count):
    """Small ones of two dtypes, and some of several chunks."""
    sizes = [3000 if index % 10 == 0 else 16 for index in range(count)]
    return deque((torch.randn(size, device="cuda"), torch.randint(9, (1,), device="cuda")) for size in sizes)


def test_many_small_tensors_cross_in_a_few_copies_and_reads(gpu, tmp_path, monkeypatch):
    replay = transitions(150)
    with rlstash.Run(tmp_path) as run:
        for step in range(3):  # the last save compares the larger ones, since they have not changed
            if gpu:
                gpu.forget_counts()
            run.save(step, {"replay": replay})
            assert gpu is None or len(gpu.downloads) <= 4
    reads = []
    read_into = Folder.read_into
    monkeypatch.setattr(Folder, "read_into", lambda *args: reads.append(args) or read_into(*args))
    back = rlstash.open(tmp_path).restore({"replay": deque()})["replay"]
    assert len(reads) <= 6
    assert gpu is None or len(gpu.uploads) == 2
    assert all(map(same, back, replay))
    assert len(back) == len(replay)


def test_no_transfer_or_temporary_is_larger_than_the_window(stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "WINDOW", 4 << 20)
    tensors = [torch.randn(size, device="cuda") for size in [3_000_000, *[300_000] * 8]]
    target = list(map(torch.zeros_like, tensors))
    stand_in.forget_counts()
    saved(tmp_path, {"all": tensors}).restore({"all": list(target)})
    sizes = stand_in.downloads + stand_in.uploads + [size for _, size in stand_in.allocations]
    assert max(sizes) <= memory.WINDOW
    assert same(target, tensors)


def test_a_full_device_is_saved_and_restored(stand_in, tmp_path):
    tensors = [torch.randn(5, device="cuda") for _ in range(3)]
    target = list(map(torch.zeros_like, tensors))
    stand_in.is_full = True
    saved(tmp_path, {"all": tensors}).restore({"all": list(target)})
    assert same(target, tensors)


def test_tensors_of_two_devices_are_kept_apart(stand_in, tmp_path):
    tensors = [torch.randn(5, device=f"cuda:{index % 2}") for index in range(6)]
    assert same(saved(tmp_path, {"all": tensors}).restore({"all": []})["all"], tensors)
    assert len(stand_in.downloads) == len(stand_in.uploads) == 2


def on_a_side_stream(gpu, work):
    if gpu:
        gpu.side_stream.append(work)
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000_000)  # cycles
        work()


def test_work_on_a_side_stream_is_awaited(gpu, tmp_path):
    tensor = torch.zeros(4, device="cuda")
    on_a_side_stream(gpu, lambda: tensor.fill_(1))
    checkpoint = saved(tmp_path, {"tensor": tensor})
    assert checkpoint.load("tensor").tolist() == [1] * 4

    on_a_side_stream(gpu, lambda: tensor.fill_(2))
    checkpoint.restore({"tensor": tensor})
    torch.cuda.synchronize()
    assert tensor.tolist() == [1] * 4


def test_the_default_device_may_be_the_gpu(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_scratch", SimpleNamespace())
    with torch.device("cuda"):
        state = {"there": torch.ones(3), "here": torch.ones(3, device="cpu")}
        with rlstash.Run(tmp_path) as run:
            run.save(0, state)
            back = rlstash.open(run).restore(dict.fromkeys(state))
    assert same(back.values(), state.values())


def test_a_tensor_from_inference_mode_is_filled(gpu, monkeypatch):
    monkeypatch.setattr(memory, "WINDOW", 8)  # it is slices that torch guards
    with torch.inference_mode():
        target = torch.zeros(3, device="cuda")
    Stored([torch.ones(3, device="cuda")]).restore([target])
    assert target.tolist() == [1] * 3


def ring(rows=4000):
    buffer = SimpleNamespace(obs=torch.randn(rows, 1000, device="cuda"), count=rows)
    return rlstash.ring(buffer, "obs", added="count")


def test_only_the_new_rows_of_a_ring_cross(gpu, tmp_path):
    buffer = ring()
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"buffer": buffer})
        buffer.obs[:40] = 1
        buffer.count += 40
        if gpu:
            gpu.forget_counts()
        run.save(1, {"buffer": buffer})
        assert gpu is None or sum(gpu.downloads) < 0.7 * buffer.obs.nbytes  # some old rows are checked again
    assert np.array_equal(rlstash.open(tmp_path).load("buffer/obs"), buffer.obs.cpu().numpy())


def test_only_the_new_rows_of_a_ring_along_axis_1_cross(gpu, tmp_path):
    def make():
        obs = torch.randn(1024, 1000, 16, device="cuda")
        buffer = SimpleNamespace(obs=obs, reward=obs[..., 0].clone(), count=1995)
        return rlstash.ring(buffer, "obs", "reward", added="count", axis=1)

    buffer, target = make(), make()
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"buffer": buffer})
        for rows in slice(995, None), slice(5):
            buffer.obs[:, rows] = buffer.reward[:, rows] = 1
        buffer.count += 10
        if gpu:
            gpu.forget_counts()
        run.save(1, {"buffer": buffer})
        assert gpu is None or sum(gpu.downloads) < 0.17 * buffer.obs.nbytes  # some old rows are checked again
    obs = target.obs
    rlstash.open(tmp_path).restore({"buffer": target})
    new = rlstash.open(tmp_path).restore({"buffer": SimpleNamespace()})["buffer"]
    assert target.obs is obs
    for restored in target, new:
        assert restored.obs.is_contiguous()
        assert torch.equal(restored.obs, buffer.obs)
        assert torch.equal(restored.reward, buffer.reward)


@pytest.mark.parametrize("same_address", [False, True])
def test_a_replaced_ring_is_saved_anew(gpu, tmp_path, same_address):
    values = np.random.default_rng(0).random((4000, 1000), np.float32)

    def make():
        tensor = torch.from_numpy(values)
        if gpu and same_address:  # as when an allocator hands a freed block out again
            return gpu._put(tensor, torch.device("cuda:0"))
        return tensor.to("cuda")

    class Buffer:
        obs = None

    buffer = Buffer()
    buffer.obs, buffer.count = make(), len(values)
    rlstash.ring(buffer, "obs", added="count")
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"buffer": buffer})
        values[3000:3010] = 0
        if same_address:
            buffer.obs = None
        buffer.obs = make()
        run.save(1, {"buffer": buffer})
    assert np.array_equal(rlstash.open(tmp_path).load("buffer/obs"), values)


def test_a_loader_that_wipes_its_own_tensor_gets_a_copy(gpu, monkeypatch):
    class Buffer:
        def __init__(self, value):
            self.rows = torch.full((9,), value, device="cuda")

        def state_dict(self):
            return {"rows": self.rows}

        def load_state_dict(self, state):
            self.rows.zero_()
            self.rows += state["rows"]

    monkeypatch.setattr(placement, "COPY_BUDGET", 0)
    structure, blobs = tree.capture([Buffer(3.0)])
    (back,) = tree.restore(structure, tree.fill_from([blob.data for blob in blobs]), [Buffer(1.0)])
    assert back.rows.tolist() == [3] * 9


@pytest.mark.parametrize("count", [20, 150])  # a long container is hashed in another way
def test_digests_are_those_of_the_cpu_and_take_few_copies(gpu, count):
    on_gpu = [*transitions(count), "text", *of_every_layout(), torch.ones(100_000, device="cuda")]
    on_cpu = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), on_gpu)
    if gpu:
        gpu.forget_counts()
    assert digests.digest(on_gpu) == digests.digest(on_cpu)
    assert gpu is None or len(gpu.downloads) < 10  # one for each dtype, and for the large one


def test_an_empty_buffer_is_known_by_a_sample(gpu):
    buffer = torch.zeros(1000, 100, device="cuda")
    assert digests.is_blank(ARRAYS, buffer)
    assert gpu is None or sum(gpu.downloads) < 2000
    buffer[500:] = 1
    assert not digests.is_blank(ARRAYS, buffer)


def test_pointers_that_are_handles_do_not_overlap():
    handles = {}

    class BehindAHandle(torch.Tensor):
        is_cpu = False

        def data_ptr(self):
            handle = handles.setdefault(self.untyped_storage().data_ptr(), 4096 + 16 * len(handles))
            return handle + self.storage_offset() * self.element_size()

    one, other = (torch.randn(100).as_subclass(BehindAHandle) for _ in range(2))
    structure, _ = tree.capture([one, other, one[10:20]])
    views = [flags.get("view") for *_, flags in structure["root"][2]]
    assert views == [[0, 0, [4]], None, [0, 40, [4]]]
