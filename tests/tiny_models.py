"""Random models of transformers and peft that take milliseconds to build."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

TOKENS = torch.tensor([[3, 7, 4, 9]])
SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def language_model(kind="llama", attention="sdpa", **settings):
    config = AutoConfig.for_model(kind, **SIZES | settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def with_adapter(base, config=None, name="default"):
    """The adapter is random, since a new one changes nothing."""
    config = config or LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(base, config, adapter_name=name).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 10)
    return model


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS).logits
