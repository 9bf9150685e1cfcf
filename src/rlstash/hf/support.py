"""What `train` needs of a trainer and its run, checked before anything trains."""

import inspect
from typing import Any

from rlstash.errors import InexactWarning, UnsupportedState, warn
from rlstash.run.checkpoint_manager import CheckpointManager
from rlstash.tree import releases
from rlstash.tree.adapters import is_a

HOOKED = "_run_epoch", "_load_rng_state", "get_batch_samples"  # the trainer's methods
_EPOCH_ARGUMENTS = (
    *("epoch", "train_dataloader"),
    *("resume_from_checkpoint", "epochs_trained", "steps_trained_in_current_epoch"),
)
_REFUSED_ARGUMENTS = {
    "auto_find_batch_size": "it begins training again with another batch size",
    "enable_jit_checkpoint": "both would save and stop on SIGTERM",
    "ignore_data_skip": "a resume has to go on where the data stood",
}
_REFUSED_BACKENDS = {"is_deepspeed_enabled": "DeepSpeed", "is_fsdp_xla_enabled": "XLA's FSDP"}


def check_trainer(trainer: Any) -> None:
    if not is_a(type(trainer), "transformers", "Trainer"):
        raise TypeError(f"train takes a transformers Trainer first, as in train(trainer, run), not {trainer!r}.")
    _check_release()
    for name, why in _REFUSED_ARGUMENTS.items():
        if getattr(trainer.args, name, False):
            raise ValueError(f"rlstash.hf.train cannot work with {name}=True, since {why}. Set it to False.")
    for flag, backend in _REFUSED_BACKENDS.items():
        if getattr(trainer, flag, False):
            raise UnsupportedState(f"rlstash.hf.train cannot save the state that {backend} holds. Use DDP or FSDP2.")
    fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if fsdp is not None and getattr(fsdp, "fsdp_version", 1) == 1:
        warn(
            "rlstash.hf.train has never been run with FSDP1, so a resume may not be exact. Use "
            "fsdp_config={'version': 2}, or try your script with `rlstash check`.",
            InexactWarning,
        )
    if getattr(trainer, "use_vllm", False):
        warn(
            "vLLM's random generators are not saved, so after a resume it samples other completions. The model, the "
            "optimizer and the place in the data come back.",
            InexactWarning,
        )


def _check_release() -> None:
    from transformers import Trainer  # here, so that `rlstash.hf` can be imported without it

    for name in HOOKED:
        if not hasattr(Trainer, name):
            raise _lacking(f"Trainer.{name}")
    taken = inspect.signature(Trainer._run_epoch).parameters
    for name in _EPOCH_ARGUMENTS:
        if name not in taken:
            raise _lacking(f"the argument {name} of Trainer._run_epoch")


def _lacking(what: str) -> UnsupportedState:
    return UnsupportedState(f"rlstash.hf.train needs transformers 5.3 or later. {releases.lacks('transformers', what)}")


def check_ranks(trainer: Any, manager: CheckpointManager) -> None:
    size = trainer.args.world_size
    if manager.ranks.size < size:
        raise ValueError(
            f"The trainer runs on {size} ranks, which must write {manager.url!r} together. Give train the location "
            "itself, or make the run after the trainer, with rlstash.Run(..., ranks=True)."
        )


def has_own_loop(trainer: Any) -> TypeError:
    return TypeError(
        f"{type(trainer).__name__} trains without Trainer's own loop, which is where rlstash.hf.train resumes and "
        "saves. Write the loop with run.steps."
    )
