import collections
import copy
import dataclasses
import importlib.util
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._pipeline import carrying

from ..helpers import DEVICE, QUICK, assert_same, module, net, randomize


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def warming_up():
    def forward(self, x):
        self.calls += 1
        return x if self.calls > 5 else x / 2

    return net(forward, calls=0)


def frames_in_a_list():
    def forward(self, x):
        self.frames = [*self.frames[-1:], x]
        return torch.stack(self.frames).mean(0)

    return net(forward, frames=[])


def delay_in_a_deque():
    def forward(self, x):
        self.line.append(x)
        return self.line[0] * 2

    return net(forward, line=collections.deque([torch.zeros(1, 1, 4, device=DEVICE)] * 5, maxlen=5))


def delay_through_attributes():
    def forward(self, x):
        y, self.d, self.c, self.b, self.a = self.d, self.c, self.b, self.a, x
        return x + y

    return net(forward, **dict.fromkeys("abcd", silence()))


def tail_that_starts_as_none():
    def forward(self, x):
        joined = torch.cat([x.new_zeros(1, 1, 2) if self.tail is None else self.tail, x], 2)
        self.tail = joined[..., -2:]
        return self.conv(joined)

    return net(forward, conv=nn.Conv1d(1, 4, 3), tail=None)


def buffer_written_in_place():
    def forward(self, x):
        self.mean.mul_(0.9).add_(x.mean(), alpha=0.1)
        return x - self.mean

    return module(forward, mean=torch.ones(1))


@dataclasses.dataclass(slots=True)
class Position:
    offset: int = 0
    step: int = 4


def position_in_an_object():
    def forward(self, x):
        start = self.position.offset
        self.position.offset += self.position.step
        self.log.append(x)  # No output depends on this, so it is not carried.
        return x + self.table[start : start + 4]

    model = net(forward, position=Position(), log=[])
    model.register_buffer("table", torch.randn(64))
    return model


STATEFUL = {
    warming_up: "calls",
    frames_in_a_list: "frames",
    delay_in_a_deque: "line",
    delay_through_attributes: "a, b, c, d",
    tail_that_starts_as_none: "tail",
    buffer_written_in_place: "mean",
    position_in_an_object: "position",
}


def silence():
    return torch.zeros(1, 1, 4, device=DEVICE)


def chunks(count):
    return torch.randn(count, 1, 1, 4, device=DEVICE)


@pytest.mark.parametrize("make", STATEFUL)
def test_state_is_found_on_silence_and_carried(make):
    model = make().to(DEVICE)
    before = copy.deepcopy(model)
    fast = t2e.convert(model, silence(), **QUICK)
    assert f"The state in {STATEFUL[make]} is carried" in str(fast.report)
    assert [spec.name for spec in fast.inputs] == ["x"]
    for original in (before, model):  # The second shows that the model was left as it was.
        for chunk in chunks(12):
            assert_same(original(chunk), fast(chunk))
        fast.reset()


@pytest.mark.parametrize("make", STATEFUL)
def test_one_graph_cannot_hold_state(make):
    with pytest.raises(t2e.ExportError, match=f"keeps state in '{STATEFUL[make].partition(',')[0]}'"):
        t2e.export_onnx(make().to(DEVICE), silence())


def test_a_lazy_table_and_a_count_that_changes_nothing_are_not_state():
    def forward(self, x):
        self.calls += 1
        if self.calls % 100 == 0:
            self.last_logged = self.calls
        if self.length < x.shape[-1]:
            self.length, self.table = x.shape[-1], torch.arange(x.shape[-1], device=x.device)
        self.latest = x
        return x + self.table[: x.shape[-1]]

    model = net(forward, calls=0, length=0)
    fast = t2e.convert(model, silence(), fallback="error", **QUICK)
    assert "carried" not in str(fast.report)
    assert (model.calls, model.length, hasattr(model, "table")) == (0, 0, False)


def test_a_list_that_grows_for_ever_is_refused_by_name():
    def forward(self, x):
        self.past.append(x)
        return torch.stack(self.past).sum(0)

    model = net(forward, past=[])
    with pytest.raises(t2e.ExportError, match="'past' takes a new form at every call"):
        t2e.convert(model, silence(), **QUICK)
    assert model.past == []


def test_state_in_a_numpy_array_is_refused_by_name():
    def forward(self, x):
        self.seen += 1
        return x if self.seen[0] < 9 else -x

    model = net(forward, seen=np.zeros(1))
    with pytest.raises(t2e.ExportError, match="'seen' is held by NumPy"):
        t2e.convert(model, silence(), **QUICK)
    assert model.seen[0] == 0


def test_a_tensor_that_grows_is_bounded_by_its_profile():
    def forward(self, x):
        self.past = torch.cat([self.past, x], 1)
        return self.past.mean(1)

    model = net(forward, past=silence())
    shapes = {"dynamic_axes": {"state.past": {1: "past"}}, "profiles": {"past": (1, 4, 8)}}
    fast = t2e.convert(model, silence(), fallback="error", **shapes, **QUICK)
    for chunk in chunks(8):
        assert_same(model(chunk), fast(chunk))
    with pytest.raises(t2e.InputError, match="past=9"):
        fast(silence())


def listener():
    def forward(self, x):
        y, self.hidden = self.gru(x, self.hidden)
        return y

    return net(forward, gru=nn.GRU(4, 4), hidden=None).to(DEVICE)


def test_two_long_streams_in_two_threads_then_save_load_and_refit(tmp_path):
    model = listener()
    fast = t2e.convert(model, samples=list(chunks(3)), refittable=True, precision="fp32")

    def follow(stream, original):
        with torch.no_grad():
            for chunk in chunks(1000):
                assert_same(original(chunk), stream(chunk))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(follow, (fast, copy.deepcopy(fast)), (copy.deepcopy(model), copy.deepcopy(model))))
    fast.save(tmp_path / "listener.t2e")
    loaded, plain = t2e.load(tmp_path / "listener.t2e"), t2e.load_numpy(tmp_path / "listener.t2e")
    for _ in range(2):
        original = copy.deepcopy(model)
        for chunk in chunks(4):
            assert_same([original(chunk)] * 2, [loaded(chunk), plain(chunk.cpu().numpy())])
        loaded.reset(), plain.reset()
    fast.refit(randomize(model))
    fast.reset()
    for chunk in chunks(3):
        assert_same(model(chunk), fast(chunk))
    if importlib.util.find_spec("tritonclient"):
        with pytest.raises(t2e.InputError, match="keeps state in hidden"):
            t2e.export_triton(tmp_path / "listener.t2e", tmp_path / "repository")


def smoothed(self, x, past, count):
    past = (past + self.layer(x[: min(count.item(), 2)]).mean(0)) / 2
    return x + past, past, count + 1


@pytest.mark.parametrize("accelerated", [False, True])
def test_memory_is_flat_over_a_thousand_chunks(accelerated):
    """A stream that kept each chunk, result or state would grow by 100 MB or more."""

    def forward(self, x):
        y, self.past, self.count = smoothed(self, x, self.past, self.count)
        return y

    def stream(model):
        state = list(start.values())

        def step(x):
            y, *state[:] = model(x, *state)
            return y

        return step

    layer, sound = nn.Linear(4, 4).to(DEVICE), torch.randn(5, 2, 8192, 4, device=DEVICE)
    start = {"past": torch.zeros(8192, 4, device=DEVICE), "count": torch.tensor(1, device=DEVICE)}
    original = stream(net(smoothed, layer=layer))
    if accelerated:
        model = net(smoothed, layer=copy.deepcopy(layer))
        engines = t2e.accelerate(model, lambda: list(map(stream(model), sound)), fallback="error", **QUICK)
        step = stream(model)
    else:
        step = engines = t2e.convert(net(forward, layer=layer, **start), samples=list(sound), fallback="error", **QUICK)
    used = []
    for number in range(1, 1001):
        chunk = sound[number % 5] + number / 1000
        expected, actual = original(chunk), step(chunk)
        if number % 100 == 0:
            assert_same(expected, actual)
            used.append((psutil.Process().memory_info().rss, torch.cuda.memory_allocated()))
    assert used[-1][0] - used[1][0] < 20e6 and used[-1][1] - used[1][1] < 2e6, used
    assert not accelerated or not engines.report.missed


def test_the_samples_run_about_once_though_a_counter_moves_late():
    def forward(self, x):
        self.frames += 1
        self.seconds = self.frames // 3
        return x + self.seconds + self.frames

    model, steps = net(forward, frames=0, seconds=0), []
    step = carrying._Run.step
    with mock.patch.object(carrying._Run, "step", lambda *given: steps.append(1) or step(*given)):
        fast = t2e.convert(model, samples=list(chunks(40)), **QUICK)
    assert 40 < len(steps) < 50 and len(fast.engines) <= 1
    for chunk in chunks(8):
        assert_same(model(chunk), fast(chunk))


def test_a_decorated_model_with_state_runs_in_pytorch():
    model, original = t2e.convert(listener(), **QUICK), listener()
    original.load_state_dict(model.state_dict())
    with pytest.warns(t2e.ConversionWarning, match="keeps state in 'hidden'"):
        for chunk in chunks(3):
            assert_same(original(chunk), model(chunk))


def test_a_count_that_is_passed_in_may_run_far_beyond_the_samples():
    def forward(self, x, count):
        return x[: min(count.item(), 3)].sum(0), count + 1

    model, x = module(forward), torch.randn(4, 2)
    fast = t2e.convert(model, samples=[(x, torch.tensor([n], dtype=torch.int32)) for n in (1, 2, 4)], fallback="error")
    assert_same(model(x, late := torch.tensor([50_000], dtype=torch.int32)), fast(x, late))
