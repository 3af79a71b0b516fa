"""Hand-written decoding loops, whose body becomes one engine."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._api.loops.iterations import Iterations
from torch2engine._api.loops.source import split_at_loop
from torch2engine._core.gpu import cuda

from ...helpers import DEVICE, QUICK, assert_same, module
from .test_accelerate import counted, without_gradients  # noqa: F401

GAIN = 1.0


class Decoder(nn.Module):
    """A row finishes once its `budget` is spent, at about one a step."""

    def __init__(self):
        super().__init__()
        self.encoder, self.cell, self.head = nn.Linear(4, 8), nn.GRUCell(8, 8), nn.Linear(8, 8)
        self.most, self.dropout = 40, 0.0
        self.eval().to(DEVICE)

    def spend(self, frame):
        return 1 + frame.tanh().mean(1) / 100

    def batched(self, text, budget):
        memory = self.encoder(text)
        frame, state, frames, later = memory[:, 0], memory[:, -1], [], []
        lengths, finished = torch.zeros_like(budget, dtype=torch.int32), torch.zeros_like(budget, dtype=torch.bool)
        for _ in range(self.most):
            weights = (memory @ state[:, :, None]).softmax(1)
            state = self.cell(nn.functional.dropout(frame, self.dropout) + (weights * memory).sum(1), state)
            output = self.head(state) * GAIN
            frames.append(output)
            budget -= self.spend(output)
            lengths[~finished] += 1
            finished |= budget < 0
            if self.most and torch.all(finished):
                break
            frame = output.tanh()
            later += [(frame, weights)]
        return torch.stack(frames), lengths, frame, state, later

    @torch.inference_mode()
    def endless(self, text, budget, scale=2.0):
        frame, state, frames, count, why = text[:, 0].repeat(1, 2), None, [], 0, "spent"
        while True:
            state = self.cell(frame, state)
            frame = self.head(state) * scale
            frames += [frame]
            count += 2
            budget = budget - self.spend(frame)
            if budget.max().item() < 0 and not len(frames) < 5:
                break
            elif len(frames) == self.most:
                why = "too long"
                break
        return torch.stack(frames), count, why

    def indexed(self, text, budget):
        states, frames = [text.new_zeros(len(text), 8) for _ in range(2)], []
        with torch.no_grad():
            for step in range(1, self.most):
                frame = text[:, step].repeat(1, 2)
                for layer, _ in enumerate(states):
                    frame = states[layer] = self.cell(frame, states[layer])
                frames.append(frame)
                if (budget < step + frame.mean() / 100).all():
                    break
        return torch.stack(frames), states, step

    def tested_first(self, text, budget):
        frame = text[:, 0].repeat(1, 2)
        while budget.max() > 0:
            frame = self.cell(frame, frame)
            budget = budget - self.spend(frame)
        return frame

    def aliased(self, text, budget):
        frame, frames = text[:, 0].repeat(1, 2), []
        while budget.max() > 0:
            frame += self.head(frame).tanh()
            frames.append(frame)
            budget = budget - 1
        return torch.stack(frames)

    def growing(self, text, budget):
        frames = text[:, :1].repeat(1, 1, 2)
        while budget.max() > frames.shape[1]:
            frames = torch.cat([frames, self.head(frames[:, -1:])], 1)
        return frames

    def remembering(self, text, budget):
        frame = text[:, 0].repeat(1, 2)
        while budget.max() > 0:
            self.last = frame = self.head(frame)
            budget = budget - 1
        return self.last

    def branching(self, text, budget):
        frame = text[:, 0].repeat(1, 2)
        while budget.max() > 0:
            frame, budget = self.head(frame), budget - 1
            if budget.max() < 1:
                frame = -frame
        return frame

    def logging(self, text, budget):
        frame, log = text[:, 0].repeat(1, 2), set()
        while budget.max() > 0:
            frame, budget = self.head(frame), budget - 1
            log.add(len(log))
        return frame, len(log)


def arguments(length, *budgets):
    return torch.randn(len(budgets), length, 4, device=DEVICE), torch.tensor(budgets, device=DEVICE) + 0.5


def accelerated(name, model=None, converts=True):
    torch.manual_seed(0)
    model = model or Decoder()
    original, calls = copy.deepcopy(model), [arguments(9, 3), arguments(50, 2, 22, 9)]

    def run():
        return [getattr(model, name)(*copy.deepcopy(call)) for call in calls]

    engines = t2e.accelerate(model, run, precision="fp32", cache=False, **QUICK)
    assert (name in [part.name for part in engines.report.parts]) == converts, engines.report
    return model, original, engines


def assert_alike(model, original, name, *call):
    """Gives the number of layers that ran in PyTorch."""
    ours, theirs = copy.deepcopy(call), copy.deepcopy(call)
    actual, layers = counted(lambda: getattr(model, name)(*ours))
    expected = getattr(original, name)(*theirs)
    if name == "endless":
        assert actual[1:] == expected[1:] and type(actual[1]) is int
        actual, expected = actual[0], expected[0]
    assert_same((expected, theirs), (actual, ours))
    return layers


@pytest.fixture(scope="module")
def batched():
    with torch.no_grad():
        return accelerated("batched")


def test_the_loop_ends_at_the_same_step_with_the_same_variables(batched):
    model, original, engines = batched
    for budgets in ((0,), (30, 3), (31, 3), (7, 32, 2), (99, 5)):
        assert assert_alike(model, original, "batched", *arguments(13, *budgets)) == 0
    assert {part.name for part in engines.report.parts} == {"batched", "encoder"}


def test_the_host_looks_once_for_many_steps(batched, monkeypatch):
    looks, call = [], arguments(13, 99)
    own = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: looks.append(tensor.dtype) or own(tensor))
    assert len(batched[0].batched(*call)[0]) == 40
    assert looks.count(torch.uint8) == 2


def test_threads_and_an_interrupt(batched, monkeypatch):
    model, original, _ = batched

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Iterations, "_advance", interrupt)
        model.batched(*arguments(11, 9))
    calls = [arguments(11, budget) for budget in range(14, 20)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(torch.no_grad()(lambda call: model.batched(*copy.deepcopy(call))), calls))
    assert_same([original.batched(*call) for call in calls], results)


def test_changes_are_noticed_and_a_file_loads(batched, tmp_path, monkeypatch):
    batched[2].save(tmp_path / "loop.t2e")
    model, original = copy.deepcopy(batched[1]), copy.deepcopy(batched[1])
    t2e.load(tmp_path / "loop.t2e", model=model)
    assert assert_alike(model, original, "batched", *arguments(13, 20)) == 0
    for each in (model, original):
        each.head.weight.data.neg_()
    assert_alike(model, original, "batched", *arguments(13, 20))  # The refit is verified in PyTorch.
    assert assert_alike(model, original, "batched", *arguments(13, 20)) == 0
    with pytest.warns(t2e.ConversionWarning, match="does not cover"):
        assert assert_alike(model, original, "batched", *arguments(51, 20)) > 20
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    with pytest.warns(t2e.ConversionWarning, match="GAIN"):
        assert assert_alike(model, original, "batched", *arguments(13, 20)) > 20


def test_a_state_that_starts_as_none_with_counters_and_several_tests():
    model, original, _ = accelerated("endless")
    for budget in (0, 17, 99):
        assert assert_alike(model, original, "endless", *arguments(13, budget)) == 0


def test_a_loop_variable_and_a_list_of_states():
    model, original, engines = accelerated("indexed")
    for length, budget in ((50, 20), (50, 99), (12, 10)):  # In the last, a step after the end would read past the text.
        assert assert_alike(model, original, "indexed", *arguments(length, budget)) == 0
    assert not engines.report.missed


@pytest.mark.slow
def test_a_test_at_the_top():
    model, original, _ = accelerated("tested_first")
    for budget in (-1, 0, 17):
        assert assert_alike(model, original, "tested_first", *arguments(13, budget)) == 0


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("aliased", "another result"),
        ("growing", "'frames' another size"),
        ("logging", "does more than compute"),
        ("remembering", "'last'"),
        pytest.param("branching", "breaks an assumption", marks=pytest.mark.slow),
    ],
)
def test_other_loops_stay_in_python_around_engines(name, reason):
    model, original, engines = accelerated(name, converts=False)
    assert reason in engines.report.left_in_torch[0]["reason"]
    assert assert_alike(model, original, name, *arguments(13, 8)) == 0


def test_source_that_is_missing_or_has_changed_is_refused(tmp_path):
    source = "def decode(self, x):\n    while x.max() > 0:\n        x = x - 1\n    return x\n"
    exec(compile(source, path := tmp_path / "decoder.py", "exec"), scope := {})
    with pytest.raises(t2e.ExportError, match="not available"):
        split_at_loop(scope["decode"])
    path.write_text(source.replace("- 1", "- 2"))
    with pytest.raises(t2e.ExportError, match="does not match"):
        split_at_loop(scope["decode"])


@pytest.mark.slow
def test_dropout_stays_random_at_each_step():
    model = Decoder()
    model.dropout = 0.5
    model, original, _ = accelerated("batched", model)
    text, budget = arguments(13, 99)

    def frames(each, seed):
        torch.manual_seed(seed)
        return each.batched(text, budget.clone())[0][20:]

    if DEVICE == "cuda":  # ONNX Runtime has a generator of its own.
        assert torch.equal(frames(model, 1), frames(model, 1))
    ours, theirs = (torch.stack([frames(each, seed) for seed in range(8)]) for each in (model, original))
    for axis in (0, 1):  # From call to call, and from step to step.
        assert 0.6 < ours.std(axis).mean() / theirs.std(axis).mean() < 1.6


@pytest.mark.gpu
def test_each_step_is_one_replay(batched, monkeypatch):
    launches, launch = [], cuda.CudaGraph.launch
    monkeypatch.setattr(cuda.CudaGraph, "launch", lambda graph, stream: launches.append(graph) or launch(graph, stream))
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()) * 2:
        launches.clear()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), warnings.catch_warnings(action="error"):
            assert_alike(*batched[:2], "batched", *arguments(13, 99))
    assert launches.count(launches[-1]) == 40


@pytest.mark.parametrize("exporter", ["torchscript", pytest.param("dynamo", marks=pytest.mark.slow)])
def test_cells_convert_on_any_device(exporter):
    cells = {"lstm": nn.LSTMCell(4, 6), "gru": nn.GRUCell(6, 5, bias=False)}
    model = module(lambda self, x: self.gru(torch.mul(*self.lstm(x, self.lstm(x))), x[:, :1].expand(-1, 5)), **cells)
    x = torch.randn(5, 4, device=DEVICE)
    fast = t2e.convert(model.to(DEVICE), samples=[x, x[:2]], exporter=exporter, fallback="error", **QUICK)
    assert_same(model(x[:3]), fast(x[:3]))
