"""Folders that transformers and peft write, as sources; and exports that they load."""

import copy
import json
import os
import tempfile

import peft
import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import rlstash
from jobs import torch_job
from rlstash import StashWarning, StateMismatch
from rlstash.cli import main
from rlstash.commands import exporting_folder
from tiny_models import TOKENS, language_model, logits, with_adapter

LAYERS = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
ADAPTERS = {
    "lora": peft.LoraConfig(**LAYERS),
    "dora": peft.LoraConfig(**LAYERS, use_dora=True),
    "biases": peft.LoraConfig(**LAYERS, bias="all"),
    "whole layers": peft.LoraConfig(**LAYERS, modules_to_save=["lm_head", "mlp"]),
    "embedding": peft.LoraConfig(target_modules=["embed_tokens"]),
    "tokens": peft.LoraConfig(**LAYERS, trainable_token_indices=[3, 4]),
    "ia3": peft.IA3Config(**LAYERS, feedforward_modules=[]),
    "loha": peft.LoHaConfig(**LAYERS),
    "lokr": peft.LoKrConfig(**LAYERS),
    "oft": peft.OFTConfig(**LAYERS, oft_block_size=4),
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_alike(one, other):
    """Run copies: `from_pretrained` leaves weights in a mapped file, whose alignment can change how a sum rounds."""
    assert torch.equal(logits(copy.deepcopy(one)), logits(copy.deepcopy(other)))


def save(location, **state):
    with rlstash.Run(location) as run:
        run.save(0, state)


def exported(source, *options):
    folder = f"out{len(os.listdir())}"
    assert main(["export", source, f"{folder}/", *options]) == 0
    return folder


def loaded(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("shard_size", ["1GB", "8KB"])
@pytest.mark.parametrize("pickled", [False, True])
def test_a_saved_model_is_a_source(shard_size, pickled):
    def tied():
        return language_model(tie_word_embeddings=True)

    model = tied()
    if pickled:
        model.config.save_pretrained("saved")
        weights = {name: tensor.detach() for name, tensor in model.named_parameters()}
        save_torch_state_dict(weights, "saved", max_shard_size=shard_size, safe_serialization=False)
    else:
        model.save_pretrained("saved", max_shard_size=shard_size)
    assert any(name.endswith("index.json") for name in os.listdir("saved")) == (shard_size == "8KB")
    assert rlstash.open("saved").config.hidden_size == 16
    assert_alike(rlstash.load_weights(tied(), "saved").target, model)
    with rlstash.Run("run") as run:
        assert_alike(run.resume(tied(), warm_start="saved")[0], model)
    with rlstash.Pool("pool") as pool:
        assert_alike(pool.slot(tied()).load(pool.add("saved", name="one")), model)
    assert main(["cp", "saved", "copy"]) == 0
    for source in "saved", "pool@one", "copy":
        assert_alike(loaded(exported(source)), model)
    with pytest.raises(StateMismatch, match=r"missing: 'lm_head\.weight'"):
        rlstash.load_weights(language_model(), "saved")
    with pytest.raises(StateMismatch, match=r"lm_head\.weight"):
        rlstash.open("saved").restore(language_model())


def test_a_trainers_output():
    model = language_model()
    options = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = TrainingArguments("output", max_steps=10, save_steps=9, logging_steps=1, **options)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": TOKENS[0], "labels": TOKENS[0]}])
    rlstash.hf.train(trainer, "run", every=9)
    trainer.save_model()
    trainer.save_state()
    assert [each.step for each in rlstash.checkpoints("output")] == [9, 10]
    assert rlstash.open("output").metrics["loss"] == trainer.state.log_history[9]["loss"]
    assert_alike(rlstash.load_weights(language_model(), "output").target, model.eval())
    assert_alike(loaded(exported("output@9")), loaded("output/checkpoint-9"))
    assert_alike(loaded(exported("run@9")), loaded("output/checkpoint-9"))
    assert_alike(loaded(exported("run")), model)
    assert rlstash.open("output/checkpoint-9/optimizer.pt").load("state/0/step") == 9


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_goes_both_ways(kind):
    base = language_model(attention_bias=True)

    def build(name="default"):
        return with_adapter(copy.deepcopy(base), copy.deepcopy(ADAPTERS[kind]), name)

    model = build()
    model.save_pretrained("saved")
    assert_alike(rlstash.load_weights(build("other"), "saved").target, model)
    assert_alike(rlstash.open("saved").restore(build()), model)
    save("run", model=model)
    with rlstash.Pool("pool") as pool:
        assert_alike(pool.slot(build()).load(pool.add("saved", name="one")), model)
    for source in "run", "saved", "pool@one":
        folder = exported(source)
        assert_alike(peft.PeftModel.from_pretrained(copy.deepcopy(base), folder), model)
        assert load_file(f"{folder}/adapter_model.safetensors").keys() >= rlstash.open("saved").arrays().keys()


def test_an_adapter_that_does_not_fit():
    with_adapter(language_model()).save_pretrained("saved")
    with pytest.raises(StateMismatch, match=r"This is a peft adapter.*\s+No name fits"):
        rlstash.load_weights(language_model(), "saved")
    wider = with_adapter(language_model(), peft.LoraConfig(target_modules=["q_proj", "k_proj", "v_proj"]))
    for load in rlstash.load_weights, restore:
        with pytest.raises(StateMismatch, match=r"k_proj\.lora_A\.default"):
            load(wider, "saved")


def warm_start(target, source):
    with rlstash.Run(tempfile.mkdtemp(dir="."), global_rng=False) as run:
        run.resume(target, warm_start=source)


def restore(target, source):
    rlstash.open(source).restore(target)


@pytest.mark.parametrize("source", ["saved", "copy"])
@pytest.mark.parametrize("load", [rlstash.load_weights, restore, warm_start])
def test_an_adapters_folder_is_not_applied_otherwise_in_silence(load, source):
    base = language_model()

    def scaled(alpha):
        return with_adapter(copy.deepcopy(base), peft.LoraConfig(**LAYERS, lora_alpha=alpha))

    model = scaled(8)
    model.save_pretrained("saved")
    assert main(["cp", "saved", "copy"]) == 0
    with pytest.warns(StashWarning, match="lora_alpha=8, but the target has 32"):
        load(scaled(32), source)

    target = scaled(8)
    target.merge_adapter()
    before = copy.deepcopy(target)
    with pytest.raises(StateMismatch, match=r"Call its unmerge_adapter\(\) first"):
        load(target, source)
    assert_alike(target, before)

    target = scaled(8)
    load(target, source)
    assert_alike(target, model)


def test_another_scale_is_named_once_for_any_source(recwarn):
    def scaled(alpha):
        return with_adapter(language_model(), peft.LoraConfig(**LAYERS, lora_alpha=alpha))

    model = scaled(8)
    save("run", model=model, reference=scaled(32))
    with pytest.warns(StashWarning, match="lora_alpha=8, but the target has 32"):
        rlstash.load_weights(scaled(32), "run", part="model")
    rlstash.load_weights(scaled(32), "run", part="reference")
    with rlstash.Run("out") as out, rlstash.follow("out") as follower:
        for step in range(3):
            out.publish(step, {"policy": model})
            out.flush()
            assert follower.update({"policy": scaled(32)}).step == step
    assert [str(each.message).partition(" has ")[2] for each in recwarn] == ["lora_alpha=8, but the target has 32."]


def test_merged_weights_go_only_into_a_merged_model(capsys):
    def build():
        return with_adapter(language_model(), peft.LoraConfig(target_modules=["q_proj", "embed_tokens"]))

    model, actor = build(), build()
    with rlstash.Run("out") as out, rlstash.follow("out") as follower, rlstash.Pool("pool") as pool:
        out.publish(0, model)
        out.flush()
        slot = pool.slot(actor)
        members = [pool.add(model), pool.add(build())]
        for member in members:
            slot.load(member)
        actor.merge_adapter()
        for load in lambda: follower.update(actor), lambda: slot.load(members[0]):
            with pytest.raises(StateMismatch, match=r"Call its unmerge_adapter\(\) first"):
                load()
        actor.unmerge_adapter()
        follower.update(actor)
        assert_alike(actor, model)

        model.merge_adapter()
        save("run", model=model)
        for weights in model, {"policy": model}, "run":
            for store in lambda weights: out.publish(1, weights), pool.add:
                with pytest.raises(rlstash.UnsupportedState, match=r"twice.*unmerge_adapter"):
                    store(weights)
    with pytest.raises(StateMismatch, match=r"twice\. Call its merge_adapter\(\) first"):
        rlstash.load_weights({"model": actor}, "run")
    actor.merge_adapter()
    assert_alike(rlstash.load_weights(actor, "run").target, model)
    assert_alike(rlstash.open("run").restore(build(), "model"), model)
    assert main(["export", "run", "new/"]) == 1
    assert "applied twice" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["lora", "tokens", "whole layers"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.filterwarnings("ignore:.*tie", "ignore:Found unexpected adapter keys.*lm_head.token_adapter")
def test_an_adapter_takes_along_embeddings_that_its_base_lacks(kind, tied):
    language_model(tie_word_embeddings=tied).save_pretrained("base")

    def base(size):
        model = loaded("base")
        model.resize_token_embeddings(size, mean_resizing=False)
        return model

    edited = base(None)
    edited.get_input_embeddings().weight.data[7] += 1
    bases = {"same": base(None), "resized": base(40), "edited": edited}
    models = {name: with_adapter(each, copy.deepcopy(ADAPTERS[kind])) for name, each in bases.items()}
    save("run", **models)
    for part, size, options in ("resized", 40, []), ("edited", None, ["--base", "base"]):
        folder = exported("run", "--part", part, *options)
        assert_alike(peft.PeftModel.from_pretrained(base(size), folder), models[part])
    same = rlstash.open(exported("run", "--part", "same", "--base", "base")).arrays()
    assert not any(name.endswith("embed_tokens.weight") for name in same)


def test_published_weights_are_exported_in_their_dtype():
    model = language_model(tie_word_embeddings=True)
    model.save_pretrained("saved")
    expected = copy.deepcopy(model).bfloat16().state_dict()
    for location, weights in ("live", model), ("folder", "saved"):
        with rlstash.Run(location, config={"lr": 0.1, "dtype": torch.float16, "reward": logits}) as out:
            out.publish(0, language_model(tie_word_embeddings=True), dtype="bfloat16")
            out.publish(1, weights, dtype="bfloat16")
        assert rlstash.open(location).config.lr == 0.1
        torch.testing.assert_close(loaded(exported(location)).state_dict(), expected, rtol=0, atol=0)


def test_the_active_adapter_is_exported_with_what_else_was_trained(capsys):
    base = language_model()
    model = with_adapter(copy.deepcopy(base), name="policy")
    model.add_adapter("ref", peft.LoraConfig(**LAYERS))
    model.base_model.model.model.norm.weight.requires_grad_().data *= 2
    inside = copy.deepcopy(base)
    inside.add_adapter(peft.LoraConfig(**LAYERS, init_lora_weights=False))
    merged = with_adapter(language_model()).merge_and_unload()
    prompted = with_adapter(language_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    save("run", two=model, inside=inside, merged=merged, prompted=prompted)
    for part, saved in ("two", model), ("inside", inside):
        folder = exported("run", "--part", part)
        assert_alike(peft.PeftModel.from_pretrained(copy.deepcopy(base), folder), saved)
    assert_alike(loaded(exported("run", "--part", "merged")), merged)
    assert main(["export", "run", "new/", "--part", "prompted"]) == main(["export", "run", "new/"]) == 1
    errors = capsys.readouterr().err
    assert "not 'PROMPT_TUNING'" in errors
    assert "holds 4 models: 'two', 'inside', 'merged', 'prompted'. Choose one" in errors


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "mixtral", "qwen3_moe"])
def test_an_export_is_the_model(kind, monkeypatch):
    monkeypatch.setattr(exporting_folder, "SHARD_BYTES", 8000)
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8} if kind == "qwen3_moe" else {}
    model = language_model(kind, **experts)
    model.generation_config.max_new_tokens = 7
    save("run", reference=language_model(), model=model, optim=torch.optim.AdamW(model.parameters()))
    folder = exported("run")
    assert "model.safetensors.index.json" in os.listdir(folder)
    assert_alike(again := loaded(folder), model)
    assert (again.generation_config.max_new_tokens, again.config.architectures) == (7, [type(model).__name__])


def test_a_folder_whose_names_transformers_has_converted_is_refused_with_advice():
    language_model("mixtral").save_pretrained("saved")
    with pytest.raises(StateMismatch, match=r"pass the state_dict\(\) of what from_pretrained gives"):
        rlstash.load_weights(language_model("mixtral"), "saved")
    model = loaded("saved")
    assert_alike(rlstash.load_weights(language_model("mixtral"), model.state_dict()).target, model)


def test_a_member_that_was_cast():
    language_model(tie_word_embeddings=True).save_pretrained("saved")
    model = loaded("saved").to(torch.bfloat16)
    with rlstash.Pool("pool") as pool:
        pool.add(model, name="one")
    again = loaded(folder := exported("pool@one"))
    assert (model.config.dtype, again.dtype) == (torch.float32, torch.bfloat16)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert rlstash.open(folder).arrays().keys() == rlstash.open("saved").arrays().keys()


def test_a_model_inside_wrappers_or_another_module():
    model = language_model()
    critic = torch.nn.ModuleDict({"body": torch.nn.DataParallel(model), "value": torch.nn.Linear(16, 1)})
    save("run", critic=critic, compiled=torch.compile(torch.nn.DataParallel(model)))
    save("bare", model=torch.nn.DataParallel(model).state_dict())
    model.config.save_pretrained("base")
    for words in "run", "run --part critic/body", "run --part compiled", "bare --base base":
        assert_alike(loaded(exported(*words.split())), model)


def test_a_member_keeps_the_config_of_the_checkpoint_that_it_came_from():
    model = language_model()
    wrapped = torch.nn.DataParallel(model)
    save("run", model=wrapped, optim=torch.optim.AdamW(model.parameters()))
    with rlstash.Pool("pool") as pool:
        for source, part in ("run", None), ("run", "model"), ("run", "model/module"), ({"actor": wrapped}, "actor"):
            assert_alike(loaded(exported(f"pool@{pool.add(source, part=part).name}")), model)


def test_a_config_that_is_no_json_fails_only_the_export(capsys):
    model = language_model()
    model.config.scale = torch.ones(1)
    save("run", model=model)
    assert main(["export", "run", "out/"]) == 1
    assert "not JSON serializable" in capsys.readouterr().err
    language_model().config.save_pretrained("base")
    assert_alike(loaded(exported("run", "--base", "base")), model)


def save_sharded(rank, folder):
    from torch.distributed.fsdp import fully_shard

    model = AutoModelForCausalLM.from_pretrained(f"{folder}/saved")
    parallel = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    for module in (*model.model.layers, model):
        fully_shard(module)
    with rlstash.Run(f"{folder}/run", ranks=True) as run:
        run.save(0, {"model": model, "parallel": parallel})


def test_the_model_of_several_ranks(tmp_path):
    model = language_model(tie_word_embeddings=True)
    model.save_pretrained("saved")
    torch_job(save_sharded, 2, str(tmp_path))
    for part in "model", "parallel":
        assert_alike(loaded(folder := exported("run", "--part", part)), model)
        assert json.loads((tmp_path / folder / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
