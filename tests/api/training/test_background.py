"""Rebuilds that run in a child process while PyTorch answers."""

import logging
import time

import psutil
import pytest
import torch
from torch import nn

import torch2engine as t2e

from ...helpers import DEVICE, QUICK, assert_same, python

GAIN = 1.0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dropout = nn.Linear(4, 4), nn.Dropout()

    def forward(self, x):
        return self.dropout(self.layer(x)) * GAIN


def evaluate(model, length):
    x = torch.ones(1, length, 4, device=DEVICE)
    with torch.no_grad():
        assert_same(model.eval().layer(x) * GAIN, model(x))


def test_training_goes_on_untouched_during_a_rebuild(caplog):
    def train(decorate):
        torch.manual_seed(0)
        model = decorate(Net().to(DEVICE))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for length in (5, 50, 50):
            evaluate(model, length)
            model.train()(torch.randn(8, 4, device=DEVICE)).square().mean().backward()
            optimizer.step()
        return model, torch.rand(3)

    caplog.set_level(logging.INFO, "torch2engine")
    (model, drawn), (plain, expected) = train(t2e.convert), train(lambda model: model)
    assert any("torch2engine" in " ".join(child.cmdline()) for child in psutil.Process().children())
    assert torch.equal(drawn, expected) and torch.equal(model.layer.weight, plain.layer.weight)
    engine = t2e.engine_of(model)
    assert model.training and engine.report.profiles[0]["x_1"][2] == 200
    evaluate(model, 120)
    with torch.no_grad():
        assert_same(model.layer(x := torch.randn(1, 120, 4, device=DEVICE)), engine(x))
    assert "in this process" not in caplog.text


def test_a_global_that_the_child_cannot_see_brings_the_rebuild_home(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "torch2engine")
    model = t2e.convert(Net().to(DEVICE), **QUICK)
    evaluate(model, 5)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    evaluate(model, 5)
    with torch.no_grad():
        assert_same(model(x := torch.randn(1, 5, 4, device=DEVICE)), t2e.engine_of(model)(x))
    assert "GAIN' is not the same in another process" in caplog.text


EXITS_EARLY = """
import psutil, time, torch, torch2engine as t2e

@t2e.convert(backend="onnxruntime", simplify=False)
class Net(torch.nn.Module):
    def forward(self, x):
        return x.relu()

model = Net().eval()
with torch.no_grad():
    model(torch.ones(1, 5)), model(torch.ones(1, 9))
while not (children := psutil.Process().children()):
    time.sleep(0.01)
print(children[0].pid)
"""


def test_exit_does_not_wait_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = python("-c", EXITS_EARLY)
    assert done.returncode == 0, done.stderr
    for _ in range(600):  # The child notices once it has started.
        if not psutil.pid_exists(pid := int(done.stdout)) or psutil.Process(pid).status() == "zombie":
            break
        time.sleep(0.1)
    else:
        pytest.fail("The child is still running.")
    assert list(tmp_path.glob("torch2engine-*")) == []


def test_a_transformers_trainer_evaluates_predicts_and_saves(tmp_path):
    import transformers as hf

    pytest.importorskip("accelerate")
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = t2e.convert(hf.BertForSequenceClassification(hf.BertConfig(**sizes, intermediate_size=16)), **QUICK)
    rows = [{"input_ids": torch.randint(1, 50, (6,)), "labels": n % 2, "unused": "text"} for n in range(10)]
    often = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    quiet = {"report_to": [], "disable_tqdm": True, "per_device_eval_batch_size": 4}
    arguments = hf.TrainingArguments(tmp_path, num_train_epochs=2, learning_rate=0.01, **often, **quiet)
    trainer = hf.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    predicted = trainer.predict(rows).predictions
    assert "refit" in t2e.engine_of(model).report.seconds
    saved = hf.BertForSequenceClassification.from_pretrained(trainer.state.best_model_checkpoint)
    assert_same(saved(torch.stack([row["input_ids"] for row in rows])).logits, predicted)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric, rel=1e-2)
