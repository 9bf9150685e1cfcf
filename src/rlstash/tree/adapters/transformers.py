"""Hugging Face's models and their configs. How a model runs, and where it came from, is the target's choice."""

from rlstash.tree.adapter import Adapter
from rlstash.tree.adapters import is_a

_OF_A_MODULE = frozenset(
    {
        # Gradient checkpointing changes no value. Its flag is of no use without its function and its hooks.
        *("gradient_checkpointing", "_gradient_checkpointing_func", "_require_grads_hook", "_require_grads_hooks"),
        *("name_or_path", "hf_device_map", "_weight_conversions"),  # from `from_pretrained`
        *("_compiled_call", "_last_compile_config", "_previous_max_cache_length"),  # from `generate`
    }
)


class Config(Adapter):
    skip = frozenset(
        {
            *("_attn_implementation_internal", "_experts_implementation_internal"),
            *("_name_or_path", "_commit_hash", "transformers_version"),
            "_original_object_hash",  # of a string, so it differs in each process
        }
    )


def adapter_for(cls: type) -> Adapter | None:
    if is_a(cls, "transformers", "PreTrainedConfig", "PretrainedConfig", "GenerationConfig"):
        return Config()
    if not is_a(cls, "torch", "Module"):
        return None
    from rlstash.tree.adapters.torch.modules import Module  # transformers also runs without torch

    adapter = Module(cls)
    adapter.skip |= _OF_A_MODULE
    return adapter
