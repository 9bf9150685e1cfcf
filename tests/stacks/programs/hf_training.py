"""transformers' and TRL's trainers on a tiny random model: `hf_training.py RUN CASE [NAME=VALUE ...]`.

A value replaces the case's own training argument. `plain=True` calls `trainer.train()` in place of rlstash.
"""

import ast
import os
import random
import signal
import sys
from unittest import mock

os.environ["HF_HUB_OFFLINE"] = "1"

import accelerate
import datasets
import peft
import safetensors.torch
import tokenizers
import torch
import transformers
import trl

import rlstash
from killed_programs import fingerprint

location, case, *edits = sys.argv[1:]
edits = {name: ast.literal_eval(value) for name, _, value in (edit.partition("=") for edit in edits)}
is_plain = edits.pop("plain", False)
every = edits.pop("every", 1)
keep = edits.pop("keep", None)
SIGNAL_AT = edits.pop("signal_at", None)  # the last rank gets it
SIGNAL = signal.Signals[edits.pop("signal", "SIGTERM")]
WIDTH = edits.pop("width", 16)
TIMINGS = "runtime", "second", "step_time"
WORDS = ["<pad>", "</s>", "<mask>", *"abcdefghijklm"]
draw = random.Random(0)
TEXTS = [" ".join(draw.choices(WORDS[3:], k=draw.randint(2, 6))) for _ in range(edits.pop("texts", 10))]

datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()
transformers.set_seed(0)
vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=vocabulary, pad_token="<pad>", eos_token="</s>", mask_token="<mask>"
)
config = transformers.LlamaConfig(
    vocab_size=len(WORDS),
    hidden_size=WIDTH,
    intermediate_size=2 * WIDTH,
    num_hidden_layers=1,
    num_attention_heads=2,
    attention_dropout=0.1,
    pad_token_id=0,
    eos_token_id=1,
    bos_token_id=None,
    architectures=["LlamaForCausalLM"],
)
model = transformers.LlamaForCausalLM(config)
noise = random.Random(1)
rewards_given = 0


def reward(completions, **_):
    """It has state of its own, in two globals."""
    global rewards_given
    rewards_given += 1
    return [text.count("a") + noise.random() / rewards_given for text in completions]


class Stream(torch.utils.data.IterableDataset):
    """Each epoch's order follows from the one before."""

    def __init__(self):
        self.rng = random.Random(2)

    def __iter__(self):
        for text in self.rng.sample(TEXTS, len(TEXTS)):
            yield {"input_ids": tokenizer(text)["input_ids"]}


class Report(transformers.TrainerCallback):
    def __init__(self):
        self.events = []

    def on_epoch_begin(self, args, state, control, **_):
        self.events.append(("epoch begins", state.global_step))

    def on_epoch_end(self, args, state, control, **_):
        self.events.append(("epoch ends", state.global_step))

    def on_step_end(self, args, state, control, **_):
        if state.global_step == SIGNAL_AT and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), SIGNAL)
        self.show(f"step {state.global_step}", state.epoch)

    def show(self, label, *more):
        optimizer = trainer.optimizer.state_dict()
        tensors = [*trainer.model.parameters(), *(t for each in optimizer["state"].values() for t in each.values())]
        tensors = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors]
        logs = [without_timings(entry) for entry in trainer.state.log_history]
        rest = repr([logs, optimizer["param_groups"], self.events, *more]).encode()
        if trainer.args.process_index == 0:
            print(f"{label}: {fingerprint(*tensors)} {fingerprint(list(rest))}", flush=True)


def without_timings(logs):
    return {name: value for name, value in logs.items() if not any(word in name for word in TIMINGS)}


def arguments(cls=transformers.TrainingArguments, **own):
    usual = {
        "output_dir": f"{location}-output",
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "learning_rate": 0.01,
        "logging_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 8,
    }
    return cls(**usual | own | edits)


def of_transformers(data=None, collator=None, callbacks=(), **own):
    texts = datasets.Dataset.from_dict({"input_ids": tokenizer(TEXTS)["input_ids"]})
    return transformers.Trainer(
        model,
        arguments(**own),
        collator or transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5),  # it masks at random
        train_dataset=data or texts,
        eval_dataset=texts.select(range(4)),
        callbacks=list(callbacks),
    )


def of_trl(name, columns, lora=False, options=None, **own):
    folder = f"{location}-model-{os.environ.get('RANK', 0)}"  # TRL loads its reference model from there
    model.config.save_pretrained(folder)
    safetensors.torch.save_model(model, f"{folder}/model.safetensors")
    return getattr(trl, f"{name}Trainer")(
        model=folder,
        args=arguments(getattr(trl, f"{name}Config"), **own),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM") if lora else None,
        **options or {},
    )


def online(name, lora=False, **own):
    options = {"reward_funcs": reward}
    return of_trl(name, {"prompt": TEXTS[:4]}, lora, options, num_generations=2, max_completion_length=4, **own)


def stopping_early():
    callback = transformers.EarlyStoppingCallback(early_stopping_patience=3, early_stopping_threshold=100)
    steps = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "max_steps": 20}
    return of_transformers(callbacks=[callback], load_best_model_at_end=True, save_total_limit=1, **steps)


CASES = {
    "epochs": lambda: of_transformers(
        max_steps=-1, num_train_epochs=3, eval_strategy="epoch", eval_on_start=True, activation_checkpointing=True
    ),
    "bf16": lambda: of_transformers(bf16=True, neftune_noise_alpha=1.0, train_sampling_strategy="group_by_length"),
    "workers": lambda: of_transformers(dataloader_num_workers=1, dataloader_persistent_workers=True),
    "stream": lambda: of_transformers(Stream(), logging_strategy="epoch"),
    "seeded": lambda: of_transformers(None, transformers.DataCollatorForLanguageModeling(tokenizer, seed=3)),
    "stopping": stopping_early,
    "grpo": lambda: online("GRPO", num_iterations=2, beta=0.1, sync_ref_model=True, ref_model_sync_steps=2),
    "grpo_lora": lambda: online("GRPO", lora=True, steps_per_generation=4, beta=0.1),
    "rloo": lambda: online("RLOO", num_iterations=2),
    "sft": lambda: of_trl("SFT", {"text": TEXTS}, lora=True),
    "dpo": lambda: of_trl("DPO", {"prompt": TEXTS, "chosen": [" a a"] * len(TEXTS), "rejected": [" b"] * len(TEXTS)}),
}
make_state = accelerate.state.AcceleratorState.__init__


def make_state_that_shards(state, *args, fsdp_plugin=None, **kwargs):
    """accelerate would ignore `fsdp` on CPUs."""
    make_state(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin


with mock.patch.object(accelerate.state.AcceleratorState, "__init__", make_state_that_shards):
    trainer = CASES[case]()
trainer.add_callback(report := Report())
if is_plain:
    output = trainer.train()
else:
    run = rlstash.Run(location, keep=rlstash.Keep(**keep)) if keep else location
    output = rlstash.hf.train(trainer, run, every=every)
assert "fsdp" not in edits or all(hasattr(each, "full_tensor") for each in trainer.model.parameters())
report.show("end", output.global_step, output.training_loss, without_timings(output.metrics))
