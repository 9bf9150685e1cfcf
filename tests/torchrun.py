"""The real torchrun, kept on loopback: `python tests/torchrun.py --nproc-per-node 2 train.py`, or `started` in a test.

torchrun's stores listen on every interface, whatever address they are given. Here each gets a socket that is bound
already. The workers only connect to those stores, and gloo is told its interface. All else is torchrun's own.
"""

import os
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress

import psutil

COMMAND = [sys.executable, __file__]
LOOPBACK = "127.0.0.1"
_MARKER = "RLSTASH_TEST_JOB"


@contextmanager
def started(command, env=None, **options):
    """Start `[*COMMAND, ...]`, or a script that runs it. At the end no worker is left, even one that is an orphan."""
    marker = uuid.uuid4().hex
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = os.environ | (env or {}) | {"PYTHONUNBUFFERED": "1", _MARKER: marker}
    with subprocess.Popen(list(map(str, command)), text=True, env=environment, **pipes | options) as job:
        job.marker = marker
        try:
            yield job
        finally:
            kill(job)


def processes_of(job):
    """torchrun gives each worker a session of its own, so they are found by their environment."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARKER) == job.marker:
                found.append(process)
    return found


def worker(job, rank):
    return next(process for process in processes_of(job) if process.environ().get("RANK") == str(rank))


def kill(job):
    """`kill -9` all of the job, as the loss of its machine would."""
    job.kill()
    while left := processes_of(job):
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def listening_addresses(job):
    """psutil reads these from /proc/net/tcp and tcp6."""
    sockets = [each for process in processes_of(job) for each in process.net_connections("tcp")]
    return [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]


def _main():
    import torch.distributed as dist

    class LoopbackStore(dist.TCPStore):
        def __init__(self, host_name, port, world_size=None, is_master=False, *more, **options):
            if is_master:
                try:
                    listener = socket.create_server((LOOPBACK, port))
                except OSError as error:  # torchrun then joins the store of the other "node" that has the port
                    raise RuntimeError(str(error)) from error
                port = listener.getsockname()[1]
                options["master_listen_fd"] = listener.detach()
            super().__init__(LOOPBACK, port, world_size, is_master, *more, **options)

    assert "torch.distributed.elastic.rendezvous" not in sys.modules, "it has imported the usual store already"
    dist.TCPStore = LoopbackStore
    socket.getfqdn = lambda name="": LOOPBACK  # the address that the workers are given
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.pop("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", None)

    from torch.distributed import run
    from torch.distributed.elastic.rendezvous import RendezvousHandler

    args = run.parse_args(sys.argv[1:])
    if not hasattr(RendezvousHandler, "use_agent_store"):
        if args.standalone or args.rdzv_backend != "static":
            sys.exit("In this torch, rank 0 would open a store of its own, on every interface.")
        with socket.create_server((LOOPBACK, 0)) as unused:
            args.master_port = unused.getsockname()[1]
    run.run(args)


if __name__ == "__main__":
    _main()
