"""Writes a zip of the folders that the installed Orbax, or torch, makes. The tests then need no old release.

Run it with the argument `orbax` under orbax-checkpoint 0.4.4 and 0.6.4 on JAX 0.4.30, and with `dcp` under torch 2.1.
"""

import collections
import shutil
import sys
import tempfile

import numpy as np

KERNEL = np.arange(6, dtype="f4").reshape(2, 3)
Pair = collections.namedtuple("Pair", "first second")


def orbax(folder):
    import jax
    import orbax.checkpoint as ocp

    tree = {"kernel": jax.numpy.array(KERNEL), "zeros": np.zeros(2), "step": 3, "none": None, "empty": {}}
    tree |= {"tuple": (np.ones(1), [2.0]), "named": Pair(np.ones(1), 2), "name": "ppo"}
    for name, kinds in {"aggregated": object, "mixed": (str, int, float)}.items():
        arguments = jax.tree.map(lambda leaf, kinds=kinds: ocp.SaveArgs(aggregate=isinstance(leaf, kinds)), tree)
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)
        ocp.Checkpointer(handler).save(f"{folder}/{name}", tree, save_args=arguments)
    handlers = {"state": ocp.PyTreeCheckpointHandler(), "args": ocp.JsonCheckpointHandler()}
    handlers["returns"] = ocp.ArrayCheckpointHandler()
    checkpointers = {name: ocp.Checkpointer(handler) for name, handler in handlers.items()}
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["return"])
    manager = ocp.CheckpointManager(f"{folder}/manager", checkpointers, options)
    items = {"state": {"kernel": KERNEL}, "args": {"lr": 0.5}, "returns": np.arange(3)}
    manager.save(4, items, metrics={"return": 1.5})
    return ocp.__version__


def dcp(folder):
    import torch
    import torch.distributed.checkpoint as dcp

    state = {"model": {"fc.weight": torch.tensor(KERNEL), "half": torch.ones(2, dtype=torch.bfloat16)}, "step": 3}
    state["optim"] = {"state": {0: {"step": torch.tensor(1.0)}}, "param_groups": [{"lr": 0.5}]}
    dcp.save_state_dict(state, dcp.FileSystemWriter(folder), no_dist=True)
    return torch.__version__[:3]


with tempfile.TemporaryDirectory() as folder:
    version = {"orbax": orbax, "dcp": dcp}[sys.argv[1]](folder)
    shutil.make_archive(f"{sys.argv[1]}-{version}", "zip", folder)
