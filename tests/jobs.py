"""Jobs of several real processes: forked ones with no framework, and torch's on gloo over loopback."""

import datetime
import multiprocessing
import os
import pickle
import signal
import tempfile
import traceback
import warnings
from pathlib import Path

import rlstash

SECONDS = 200  # for a whole job
PATIENCE = 120  # for one rank to wait for another
_SLOW_TO_IMPORT = "torch.distributed.optim", "torch.distributed.fsdp", "gymnasium"


class Died(int):
    """In place of the result of a rank that ended without one: its exit code, or minus the signal."""


class FolderMailbox:
    """Stands in for a framework's key-value store."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def put(self, key, value):
        draft = self.folder / f"{key}.{os.urandom(6).hex()}.draft"
        draft.write_bytes(value)
        draft.replace(self.folder / key)

    def get(self, key):
        try:
            return (self.folder / key).read_bytes()
        except FileNotFoundError:
            return None

    def delete(self, key):
        (self.folder / key).unlink(missing_ok=True)


def forked(work, size, *args, may_die=False, patience=PATIENCE):
    """Run `work(group, *args)` in `size` forked processes, and return their results. A `Run` takes `ranks=group`."""
    from rlstash.ranks.job import Group

    with tempfile.TemporaryDirectory() as folder:
        groups = [Group(rank, range(size), FolderMailbox(folder), patience) for rank in range(size)]
        return _launch("fork", [(work, group, *args) for group in groups], may_die)


def torch_job(work, size, *args, may_die=False):
    """Run `work(rank, *args)` in `size` processes of one gloo group, and return their results.

    They are forked from a server that has imported torch, and never used it. So `work` must be a module's function.
    """
    multiprocessing.set_forkserver_preload(["torch", "torch.distributed", "torch._dynamo", "rlstash", *_SLOW_TO_IMPORT])
    with tempfile.TemporaryDirectory() as folder:
        source = work.__code__.co_filename, work.__name__  # pytest's modules cannot be imported by their names
        calls = [(_on_gloo, rank, size, f"{folder}/store", source, args) for rank in range(size)]
        return _launch("forkserver", calls, may_die)


def _on_gloo(rank, size, store, source, args):
    import importlib.util
    import sys

    import torch.distributed as dist

    file, name = source
    spec = importlib.util.spec_from_file_location(Path(file).stem, file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE=str(size))
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size, timeout=timeout)
    result = getattr(module, name)(rank, *args)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    return result


def _launch(method, calls, may_die):
    context = multiprocessing.get_context(method)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(len(calls))]
        processes = [context.Process(target=_rank, args=(file, *call)) for file, call in zip(files, calls, strict=True)]
        try:
            for process in processes:
                process.start()
            for rank, process in enumerate(processes):
                process.join(SECONDS)
                assert process.exitcode is not None, f"Rank {rank} hangs."
        finally:
            for process in filter(lambda process: process.is_alive(), processes):
                process.kill()
                process.join()
        results = []
        for file, process in zip(files, processes, strict=True):
            results.append(pickle.loads(file.read_bytes()) if process.exitcode == 0 else Died(process.exitcode))
        if not may_die:
            errors = "\n".join(file.read_text() for file in sorted(Path(folder).glob("*.error")))
            assert not any(isinstance(result, Died) for result in results), f"{errors}{results}"
    return results


def _rank(file, work, *args):
    warnings.simplefilter("error", rlstash.StashWarning)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray leaves a handler in a process that has used it
    try:
        file.write_bytes(pickle.dumps(work(*args)))
    except BaseException:
        file.with_suffix(".error").write_text(f"Rank {file.name}: {traceback.format_exc()}")
        raise
