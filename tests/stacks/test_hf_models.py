"""Models of transformers and peft as state."""

import pytest
import torch

import rlstash
from tiny_models import TOKENS, language_model, logits, with_adapter

pytestmark = pytest.mark.filterwarnings("ignore:.*gradient_checkpointing.* is deprecated")


def lora():
    return with_adapter(language_model())


def save(folder, model):
    with rlstash.Run(folder) as run:
        run.save(0, {"model": model})


def resume(folder, model):
    with rlstash.Run(folder) as run:
        run.resume({"model": model})


def gradients(model):
    model.train().zero_grad()
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


@pytest.mark.parametrize("build", [language_model, lora])
@pytest.mark.parametrize("cache", [None, "static"])
def test_a_model_that_has_generated_text_comes_back_with_no_warning(tmp_path, build, cache):
    saved, resumed, played = build(), build(), build()
    with rlstash.Run(tmp_path / "run") as run:
        run.resume({"model": saved})
        saved.generate(input_ids=TOKENS, max_new_tokens=2, cache_implementation=cache)
        run.save(0, {"model": saved})
    resume(tmp_path / "run", resumed)
    rlstash.open(rlstash.Pool(tmp_path / "pool").add(saved)).restore(played)
    expected = saved.generate(input_ids=TOKENS, max_new_tokens=4)
    for model in resumed, played:
        assert torch.equal(model.generate(input_ids=TOKENS, max_new_tokens=4), expected)


@pytest.mark.parametrize("build", [language_model, lora])
@pytest.mark.parametrize("target_has_it", [False, True])
def test_gradient_checkpointing_is_the_targets_choice(tmp_path, build, target_has_it):
    saved, fresh = build(), build()
    (fresh if target_has_it else saved).gradient_checkpointing_enable()
    save(tmp_path, saved)
    resume(tmp_path, fresh)
    assert fresh.is_gradient_checkpointing == target_has_it
    torch.testing.assert_close(gradients(fresh), gradients(saved), rtol=0, atol=0)


def test_a_config_comes_back_but_for_how_the_model_runs_and_where_it_came_from(tmp_path):
    language_model().save_pretrained(tmp_path / "base")
    fresh = language_model(attention="eager")
    saved = type(fresh).from_pretrained(tmp_path / "base")
    saved.generation_config.max_new_tokens = 5
    save(tmp_path / "run", saved)
    resume(tmp_path / "run", fresh)
    assert fresh.generation_config.max_new_tokens == 5
    assert (fresh.config._attn_implementation, fresh.config._name_or_path, fresh.name_or_path) == ("eager", "", "")
    assert list(rlstash.open(tmp_path / "run").arrays("model")) == list(saved.state_dict())
    torch.testing.assert_close(logits(fresh), logits(saved))
