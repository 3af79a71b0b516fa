import copy
import gc
import inspect
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch2engine as t2e

from ...helpers import DEVICE, QUICK, assert_same, net, randomize


class Counting(torch.overrides.TorchFunctionMode):
    layers = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.layers += getattr(func, "__name__", "").startswith(("linear", "addmm", "conv", "gru", "lstm"))
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def counted(action):
    """The action's result, and how many layers with weights PyTorch itself ran."""
    with Counting() as counting:
        return action(), counting.layers


def sound(length):
    return torch.randn(1, 1, length, device=DEVICE)


class Codec(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.encoder, self.decoder, self.drive = nn.Conv1d(1, width, 4, 4), nn.ConvTranspose1d(width, 1, 4, 4), 1.0
        self.eval().to(DEVICE)

    def encode(self, sound):
        return (self.encoder(sound) * self.drive).tanh()

    def decode(self, code, gain=1.0):
        return self.decoder(code) * gain


class Player:
    """A program that is not a module."""

    def __init__(self, codec):
        self.parts = {"codec": codec}

    def __call__(self, sound, gain=1.0):
        code = self.parts["codec"].encode(sound).cpu().numpy()
        return self.parts["codec"].decode(torch.from_numpy(code).to(DEVICE), gain)


def accelerated(player, **options):
    return t2e.accelerate(player, lambda: [player(sound(40), 0.5), player(sound(400))], **options)


def test_methods_run_on_engines_until_removed_and_after_loading(tmp_path):
    codec, x = Codec(), sound(120)
    player, other = Player(codec), Player(copy.deepcopy(codec))
    expected, before = player(x, 1.3), (set(vars(codec)), list(codec.state_dict()), inspect.signature(codec.decode))
    engines = accelerated(player, precision="fp32")
    actual, layers = counted(lambda: player(x, 1.3))
    assert_same(expected, actual)
    assert (layers, len(engines.engines)) == (0, 2)
    assert (type(codec), list(codec.state_dict()), inspect.signature(codec.decode)) == (Codec, *before[1:])
    report = engines.report
    assert [(part.name, part.calls) for part in report.parts] == [("parts.codec.encode", 2), ("parts.codec.decode", 2)]
    assert 0 < report.engine_share <= 1 and "the same as before" in str(report) and report.to_dict()["missed"] == []
    for twin in (copy.deepcopy(player), pickle.loads(pickle.dumps(player))):
        assert counted(lambda twin=twin: torch.equal(twin(x, 1.3), expected)) == (True, 2)
    engines.save(tmp_path / "player.t2e")
    engines.remove()
    assert torch.equal(player(x, 1.3), expected) and set(vars(codec)) == before[0]

    loaded = t2e.load(tmp_path / "player.t2e", model=other)
    actual, layers = counted(lambda: other(x, 1.3))
    assert_same(expected, actual)
    assert (layers, loaded.report.parts[0].name) == (0, "parts.codec.encode")
    changed = copy.deepcopy(codec)
    changed.drive = 2.0
    for wrong, message in (
        (Codec(16), "layer 'parts.codec.encoder' is Conv1d.1, 16"),
        (Codec(), "tensor 'parts.codec.encoder.weight'"),
        (changed, "'drive' of 'parts.codec'"),
    ):
        with pytest.raises(t2e.LoadError, match=message):
            t2e.load(tmp_path / "player.t2e", model=Player(wrong))
        assert set(vars(wrong)) == before[0]
    for open_it in (t2e.load, t2e.load_numpy):
        with pytest.raises(t2e.LoadError, match="model="):
            open_it(tmp_path / "player.t2e")


def test_calls_that_no_engine_covers_run_in_pytorch_and_are_counted():
    codec, x = Codec(), sound(120)
    player, reference = Player(codec), Player(original := copy.deepcopy(codec))
    engines = accelerated(player, **QUICK)
    with pytest.warns(t2e.ConversionWarning) as caught:
        for _ in range(2):
            assert_same(original.encode(long := sound(800)), codec.encode(long))
        with torch.enable_grad():
            assert codec.encode(x).requires_grad
        codec.train().encode(x), codec.eval()
        codec.drive = original.drive = 2.0
        assert_same(reference(x), player(x))
    assert len(caught) == 4
    assert {each["reason"]: each["calls"] for each in engines.report.missed} == {
        "its engine does not cover some calls": 2,
        "the call needs gradients": 1,
        "it is in training mode": 1,
        "'drive' has changed": 1,
    }
    codec.drive = original.drive = 1.0
    original.load_state_dict(randomize(codec).state_dict())
    assert_same(reference(x), player(x))
    assert counted(lambda: player(x))[1] == 0


def listener():
    def forward(self, x):
        y, self.hidden = self.gru(x, self.hidden)
        return y

    return net(forward, gru=nn.GRU(4, 4), hidden=None).to(DEVICE)


def test_state_and_loops_stay_in_python_around_their_engines():
    def infer(self, x):
        self.listener.hidden, outputs = None, []
        while len(outputs) < 6 and bool(x.isfinite().all()):
            outputs.append(x := self.listener(x))
        return torch.cat(outputs)

    model, x = net(infer, listener=listener()), torch.randn(1, 1, 4, device=DEVICE)
    expected = model(x)
    engines = t2e.accelerate(model, lambda: model(torch.randn_like(x)), precision="fp32", **QUICK)
    actual, layers = counted(lambda: model(x))
    assert_same(expected, actual)
    assert (layers, len(engines.report.parts[0].engines)) == (0, 2)
    reasons = {each["submodule"]: each["reason"] for each in engines.report.left_in_torch}
    assert "state in 'listener.hidden'" in reasons[""] and "keeps state in 'hidden'" in reasons["listener"]


def test_a_loop_that_an_argument_counts_stays_in_python_around_its_engine():
    def refine(self, x, rounds):
        for _ in range(rounds):
            x = self(x)
        return x

    model, x = net(lambda self, x: self.layer(x).tanh(), layer=nn.Linear(4, 4)).to(DEVICE), torch.randn(2, 4).to(DEVICE)
    type(model).refine = refine
    expected = model.refine(x, 7)
    t2e.accelerate(model, lambda: model.refine(x, 4), **QUICK)
    actual, layers = counted(lambda: model.refine(x, 7))
    assert_same(expected, actual)
    assert layers == 0


def test_a_step_that_writes_into_its_argument_does_so_on_an_engine_too():
    def step(self, x, total):
        total += self.layer(x)
        return total * x

    model, x = net(step, layer=nn.Linear(4, 4)).to(DEVICE), torch.randn(2, 4, device=DEVICE)
    original = copy.deepcopy(model)
    t2e.accelerate(model, lambda: model(x, torch.rand_like(x)), precision="fp32", **QUICK)
    ours, theirs = torch.ones_like(x), torch.ones_like(x)
    actual, layers = counted(lambda: [model(x, ours) for _ in range(2)])
    assert_same(([original(x, theirs) for _ in range(2)], theirs, 0), (actual, ours, layers))
    with pytest.warns(t2e.ConversionWarning, match="shares memory"):
        assert_same(original(theirs, theirs), model(ours, ours))


def test_two_threads_share_the_engines():
    player = Player(codec := Codec())
    reference = Player(copy.deepcopy(codec))
    accelerated(player, **QUICK)

    def play(length):
        with torch.inference_mode():
            for _ in range(50):
                assert_same(reference(x := sound(length)), player(x))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(play, (80, 200)))


@pytest.mark.parametrize("failing_run", [1, 4, 7])
def test_an_error_in_run_leaves_the_target_as_it_was(failing_run):
    codec, x, runs = Codec(), sound(40), []
    before, expected = set(vars(codec)), codec.encode(x)

    def run():
        runs.append(codec.encode(x))
        if len(runs) >= failing_run and (failing_run < 7 or "encode" in vars(codec)):
            raise KeyError("the user's own")

    with pytest.raises(KeyError, match="the user's own"):
        t2e.accelerate(codec, run, **QUICK)
    assert set(vars(codec)) == before and torch.equal(codec.encode(x), expected)


def test_a_result_that_changes_is_refused():
    codec, x = Codec(), sound(40)
    with pytest.raises(t2e.VerificationError, match="returns something else: 'result.1'"):
        t2e.accelerate(codec, lambda: (codec.encode(x), "encode" in vars(codec)), precision="fp32", **QUICK)
    assert "encode" not in vars(codec)


def test_nothing_to_convert_says_why():
    codec = Codec()
    with torch.enable_grad(), pytest.raises(t2e.ExportError, match=r"(?s)Nothing.*needs gradients.*no_grad"):
        t2e.accelerate(codec, lambda: codec.encode(sound(40)))
    with pytest.raises(t2e.ExportError, match="calls no module"):
        t2e.accelerate([codec], lambda: None)
    with pytest.raises(t2e.InputError, match="target must be"):
        t2e.accelerate(types.SimpleNamespace(), lambda: None)
    with pytest.raises(t2e.InputError, match="does not take 'profiles'"):
        t2e.accelerate(codec, lambda: None, profiles={})


def test_the_recorded_calls_are_not_kept_and_a_random_result_is_not_compared():
    model = net(lambda self, x: self.layer(x) + torch.rand_like(x), layer=nn.Linear(13, 13)).to(DEVICE)
    options = {"precision": "fp32", "simplify": False, "cuda_graphs": False}  # A CUDA graph has buffers of that shape.
    engines = t2e.accelerate(model, lambda: model(torch.randn(17, 13, device=DEVICE)), **options)
    assert "draws random numbers" in engines.report.result
    gc.collect()
    assert not any(type(each) is torch.Tensor and each.shape == (17, 13) for each in gc.get_objects())


def test_a_long_run_is_verified_on_a_few_calls_that_span_it():
    model = net(lambda self, x: self.layer(x), layer=nn.Linear(4, 4)).to(DEVICE)
    lengths = [*range(20, 60), 3, *range(30, 40)]
    engines = t2e.accelerate(model, lambda: [model(torch.randn(n, 4, device=DEVICE)) for n in lengths], **QUICK)
    (report,) = engines.report.parts[0].engines
    assert [each.partition("=")[2] for each in report.checked if each.startswith("call")][11:] == ["31)", "3)", "39)"]
    assert report.checked[0].endswith("=59)")  # The largest is the example.


def test_the_report_says_which_calls_of_run_itself_miss_their_engine():
    codec = Codec()

    def run():
        with torch.enable_grad():
            codec.encode(sound(8))
        codec.encode(sound(8))

    with pytest.warns(t2e.ConversionWarning, match="needs gradients"):
        report = t2e.accelerate(codec, run, **QUICK).report
    assert not report.missed and "Some of `run`'s calls, as the call needs gradients" in str(report)


def test_a_streams_steady_state_has_an_engine_of_fixed_sizes(tmp_path):
    def forward(self, x, length, past, position):
        context = past[6 - min(6, position.item()) :]
        frames = torch.cat([context, x[: length.item()]])
        return self.layer(frames).mean(0), torch.cat([past, x])[-6:], position + 2

    def listen(model):
        outputs, state = [], (torch.zeros(6, 4, device=DEVICE), torch.tensor(0, device=DEVICE))
        for x in chunks:
            y, *state = model(x, torch.tensor(2, device=DEVICE), *state)
            outputs.append(y)
        return outputs

    model, chunks = net(forward, layer=nn.Linear(4, 4)).to(DEVICE), torch.randn(8, 2, 4, device=DEVICE)
    engines = t2e.accelerate(model, lambda: listen(model), precision="fp32", cache=False, backend=QUICK["backend"])
    steady, general = (each._program.parts[0].graph for each in engines._converted)
    assert steady.engine_spec.checks and "Min" not in steady.operators and "Min" in general.operators
    engines.save(tmp_path / "stream.t2e")
    engines.remove()
    engines = t2e.load(tmp_path / "stream.t2e", model=model, backend=QUICK["backend"])
    for _ in range(2):  # The second time, both engines take new weights.
        assert_same(listen(copy.deepcopy(model)), listen(model))
        assert counted(lambda: listen(model))[1] == 0 and not engines.report.missed
        randomize(model)


def test_a_steady_state_that_does_not_convert_leaves_the_other_engine():
    def forward(self, x, position):
        return self.layer(x[: position.clamp(max=3).item() + 1]).sum(0)

    model, x = net(forward, layer=nn.Linear(4, 4)).to(DEVICE), torch.randn(4, 4, device=DEVICE)
    positions = torch.arange(5, device=DEVICE)
    engines = t2e.accelerate(model, lambda: [model(x, each) for each in positions], precision="fp32", **QUICK)
    assert len(engines.report.parts[0].engines) == 1 and counted(lambda: model(x, positions[4]))[1] == 0
