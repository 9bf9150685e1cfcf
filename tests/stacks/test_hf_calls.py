"""`rlstash.hf.train` within one process: what it refuses, what it names, and what a script may change."""

import os
import threading
import types
import warnings

import pytest
import torch

import rlstash

os.environ["HF_HUB_OFFLINE"] = "1"
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
rewards = types.ModuleType("rewards")
rewards.__file__ = __file__


class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))

    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


class Interrupt(StopAt):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            raise KeyboardInterrupt


@pytest.fixture
def make(tmp_path):
    def make(*callbacks, cls=transformers.Trainer, shift=0.0, **own):
        torch.manual_seed(0)
        usual = {"max_steps": 6, "lr_scheduler_type": "constant", "per_device_train_batch_size": 2}
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        args = transformers.TrainingArguments(tmp_path / "output", **usual | quiet | own)
        data = [{"x": torch.rand(2) + shift} for _ in range(8)]
        return cls(Net(), args, train_dataset=data, callbacks=list(callbacks))

    return make


def weights_of(model):
    return [each.tolist() for each in model.parameters()]


def trained(trainer, run=None):
    output = trainer.train() if run is None else rlstash.hf.train(trainer, run, every=1)
    return weights_of(trainer.model), output.global_step, output.training_loss


def test_the_model_is_a_part_and_no_hook_stays(make, tmp_path):
    trainer = make()
    names = set(vars(trainer.callback_handler))
    weights, *_ = trained(trainer, tmp_path / "run")
    assert set(vars(trainer.callback_handler)) == names
    assert not any(callable(getattr(type(trainer), name, None)) for name in vars(trainer))

    assert list(rlstash.open(tmp_path / "run").load("model")) == list(trainer.model.state_dict())
    rlstash.load_weights(other := Net(), tmp_path / "run")
    assert weights_of(other) == weights


def test_more_steps_reopen_a_finished_run(make, tmp_path):
    for max_steps in 3, 4:  # within an epoch, and at its end
        trained(make(max_steps=max_steps), tmp_path / "run")
    assert trained(make(), tmp_path / "run") == trained(make())


def test_a_callbacks_stop_holds_until_the_callbacks_change(make, tmp_path):
    stopped = trained(make(StopAt(3)), tmp_path / "run")
    assert trained(make(StopAt(3)), tmp_path / "run") == stopped
    assert trained(make(StopAt(5)), tmp_path / "run") == trained(make(StopAt(5)))
    assert trained(make(), tmp_path / "run") == trained(make())


def test_the_same_trainer_goes_on_after_an_exception(make, tmp_path):
    trainer = make(interrupt := Interrupt(3))
    with rlstash.Run(tmp_path / "run") as run:
        with pytest.raises(KeyboardInterrupt):
            trained(trainer, run)
        interrupt.step = None
        assert trained(trainer, run) == trained(make())


def test_a_subclass_gets_back_its_own_attributes(make, tmp_path):
    class Scaling(transformers.Trainer):
        calls = 0

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.rules = [torch.sin, lambda loss: loss * len(seen), lambda loss: loss * Scaling.calls]
            self.rule = self.rules[1]
            self.lock = threading.Lock()

        def compute_loss(self, model, inputs, **kwargs):
            loss = super().compute_loss(model, inputs, **kwargs)
            self.mean = 0.5 * getattr(self, "mean", 0) + loss.detach()
            Scaling.calls += 1
            seen.append(inputs["x"])
            if self.state.global_step == 1:
                self.rule = self.rules[2]
            return self.rule(loss) * self.mean * len(seen)

    results = []
    for run, steps in (None, 6), (tmp_path / "run", 3), (tmp_path / "run", 6):
        seen, Scaling.calls = [], 0
        results.append(trained(make(cls=Scaling, max_steps=steps), run))
    assert results[2] == results[0]


def test_a_variable_of_the_users_module_comes_back(make, tmp_path):
    class Adding(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            rewards.total += state.global_step

    for steps in 3, 6:
        rewards.total = 0
        trained(make(Adding(), max_steps=steps), tmp_path / "run")
    assert rewards.total == sum(range(7))


def test_a_lock_that_a_callback_makes_late_costs_no_other_state(make, tmp_path):
    class Locking(transformers.TrainerCallback):
        lock = None

        def on_step_end(self, *_, **__):
            self.lock = self.lock or threading.Lock()

    class Remembering(transformers.TrainerCallback):
        def __init__(self):
            self.first = None

        def on_step_end(self, args, state, control, **_):
            self.first = self.first or state.global_step

    for steps in 2, 4, 6:
        trained(make(Locking(), remembering := Remembering(), summing := Summing(), max_steps=steps), tmp_path / "run")
    assert (remembering.first, summing.total) == (1, 6)


class Summing(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        self.total = getattr(self, "total", 0) + 1


class Counting(transformers.TrainerCallback):
    def __init__(self):
        self.numbers = (number for number in range(100))

    def on_step_end(self, *_, **__):
        next(self.numbers)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (lambda make: make(max_steps=3), lambda make: make(shift=1.0), "(data|dataset') differs"),
        (lambda make: make(max_steps=3), lambda make: make(per_device_train_batch_size=1), "training data differs"),
        (lambda make: make(max_steps=4), lambda make: make(data_seed=1), "training data differs"),
        (lambda make: make(max_steps=3), lambda make: make(learning_rate=1.0), "learning_rate"),
        (lambda make: make(Summing(), max_steps=3), lambda make: make(), "callbacks.Summing"),
        (lambda make: make(Counting(), max_steps=3), lambda make: make(Counting()), "callbacks.Counting/numbers"),
    ],
)
def test_what_does_not_come_back_is_named(make, tmp_path, first, second, message):
    trained(first(make), tmp_path / "run")
    with pytest.warns(rlstash.StashWarning, match=message):
        trained(second(make), tmp_path / "run")


def test_an_edited_lora_alpha_is_named(make, tmp_path):
    def with_lora(alpha, **own):
        def trainer_of(model, *args, **kwargs):
            adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], lora_alpha=alpha))
            return transformers.Trainer(adapted, *args, **kwargs)

        return make(cls=trainer_of, **own)

    trained(with_lora(8, max_steps=3), tmp_path / "run")
    with pytest.warns(rlstash.StashWarning, match=r"lora_alpha=8, but the target has 32\. The stored value stays"):
        resumed = trained(with_lora(32), tmp_path / "run")
    assert resumed == trained(with_lora(8))


def test_the_older_fsdp_is_named(make, tmp_path, monkeypatch):
    trainer = make()
    monkeypatch.setattr(trainer.accelerator.state, "fsdp_plugin", types.SimpleNamespace(fsdp_version=1), raising=False)
    monkeypatch.setattr(trainer, "train", lambda: pytest.fail("it trains without a warning"))
    with warnings.catch_warnings(action="error"), pytest.raises(rlstash.InexactWarning, match="FSDP1"):
        rlstash.hf.train(trainer, tmp_path / "run")


def test_bad_calls_are_refused(make, tmp_path, monkeypatch):
    class OwnLoop(transformers.Trainer):
        def train(self):
            pass

    run = tmp_path / "run"
    with pytest.raises(TypeError, match="takes a transformers Trainer first"):
        rlstash.hf.train(Net(), run)
    with pytest.raises(TypeError, match="takes a Run or a location"):
        rlstash.hf.train(make(), None)
    with pytest.raises(ValueError, match="every must be at least 1"):
        rlstash.hf.train(make(), run, every=0)
    with pytest.raises(ValueError, match="ignore_data_skip=True"):
        rlstash.hf.train(make(ignore_data_skip=True), run)
    with pytest.raises(TypeError, match="OwnLoop trains without Trainer's own loop"):
        rlstash.hf.train(make(cls=OwnLoop), run)

    with rlstash.Run(run) as other:
        other.save(0, {"model": Net()})
    with pytest.raises(rlstash.StateMismatch, match=r"was not saved by rlstash\.hf\.train"):
        rlstash.hf.train(make(), run)

    monkeypatch.delattr(transformers.Trainer, "_run_epoch")
    with pytest.raises(rlstash.UnsupportedState, match=r"transformers .* lacks .*Trainer\._run_epoch"):
        rlstash.hf.train(make(), run)
