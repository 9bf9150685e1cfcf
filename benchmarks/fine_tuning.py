"""RL fine-tuning of a real language model, at the rate at which few of its bfloat16 weights change in a step."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE = 3e-6
WARM_UP = 5  # steps, in which Adam's moments settle
GROUP = 4
NEW_TOKENS = 16
TOPICS = "rivers", "chess", "bread", "volcanoes", "bicycles", "owls", "jazz", "glass", "tides", "maps", "wool", "comets"
ASKS = "Tell me about", "Write a line on", "What is odd about", "Explain", "Ask me about", "Joke about", "Define"


def load(dtype):
    disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


class FineTuning:
    """AdamW on fp32 masters. A step takes four completions of one prompt, with advantages normalised in the group."""

    def __init__(self, steps):
        torch.manual_seed(0)
        self.model = load(torch.float32)
        self._groups = iter(_sample(self.model, WARM_UP + steps))
        _spread(self.model)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=RATE, weight_decay=0, fused=True)
        for _ in range(WARM_UP):
            self.step()

    def step(self):
        tokens = next(self._groups)
        completions = tokens[:, -NEW_TOKENS:]
        rewards = (completions % 2).float().mean(1) + 0.01 * torch.rand(GROUP)  # any rule that tells them apart
        advantages = (rewards - rewards.mean()) / rewards.std()
        logits = self.model(tokens[:, :-1], logits_to_keep=NEW_TOKENS).logits
        log_probs = logits.log_softmax(-1).gather(-1, completions[..., None])
        self._optimizer.zero_grad(set_to_none=False)
        (-advantages * log_probs.mean((1, 2))).mean().backward()
        self._optimizer.step()


def _sample(model, groups):
    """All from the starting model, and at once, which is many times quicker on a CPU."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    prompts = [f"{ASKS[number % len(ASKS)]} {TOPICS[number % len(TOPICS)]}." for number in range(groups)]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    tokens = model.generate(**inputs, **lengths, do_sample=True, num_return_sequences=GROUP)
    paddings = (inputs.attention_mask == 0).sum(1).tolist()
    return [group[:, padding:] for group, padding in zip(tokens.split(GROUP), paddings, strict=True)]


@torch.no_grad()
def _spread(model):
    """The published weights are bfloat16, so each starts in the middle of its rounding cell, unlike in a long run."""
    for weight in model.parameters():
        offsets = torch.randint(-0x7FFF, 0x8000, weight.shape, dtype=torch.int32)
        weight.view(torch.int32).add_(offsets * (weight != 0))
