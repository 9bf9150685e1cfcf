import subprocess

import torchrun

SCRIPT = """
import sys
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 0:
    print("ready")
sys.stdin.read()
"""


def test_nothing_of_a_job_listens_beyond_loopback(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [*torchrun.COMMAND, "--nproc-per-node", 2, tmp_path / "script.py"]
    with torchrun.started(command, stdin=subprocess.PIPE, stderr=None) as job:
        assert job.stdout.readline() == "ready\n"
        addresses = torchrun.listening_addresses(job)
    assert len(addresses) >= 3  # a store, and gloo in each rank
    assert set(addresses) == {"127.0.0.1"}
    assert torchrun.processes_of(job) == []
