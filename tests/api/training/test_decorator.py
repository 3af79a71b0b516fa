import copy
import gc
import inspect
import pickle
import random
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._api.training import background
from torch2engine._runtime.pytorch.tracking.fingerprint import Fingerprint

from ...helpers import DEVICE, ROOT, assert_same, module, python, small_cnn


@t2e.convert
class Net(nn.Module):
    """A small network."""

    bonus = 0.0

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.LeakyReLU(), nn.Linear(8, 3))
        self.settings, self.plain, self.calls = types.SimpleNamespace(gain=1.0), torch.ones(()), 0

    def forward(self, x, shift=0.0):
        self.calls += 1
        return self.body(x) * self.settings.gain * self.plain + shift + self.bonus


@pytest.fixture
def builds(monkeypatch):
    """The profiles of each conversion in this process. Rebuilds stay here, as a child takes seconds to start."""
    made, real = [], background.convert_now

    def counted(*args):
        made.append((result := real(*args)).report.profiles)
        return result

    monkeypatch.setattr(background, "convert_now", counted)
    monkeypatch.setattr(background, "has_registered_decompositions", lambda: True)
    return made


def assert_evaluates(model, *args, tolerance=5e-3, **kwargs):
    """Compares the call without gradients, on an engine, with the call in PyTorch."""
    with torch.no_grad():
        actual = model.eval()(*args, **kwargs)
    expected = model(*args, **kwargs)
    assert expected.requires_grad
    assert actual.device == expected.device
    assert_same(expected, actual, tolerance)
    t2e.engine_of(model)  # Waits for any rebuild.


def test_the_model_stays_ordinary():
    model, x = Net(), torch.randn(5, 4)
    assert (type(model).__name__, Net.__doc__, Net.__module__) == ("Net", "A small network.", __name__)
    assert list(inspect.signature(model.forward).parameters) == ["x", "shift"]
    attributes, keys = set(vars(model)), list(model.state_dict())
    with torch.no_grad():
        model(x)
    model.eval()(x).sum().backward()
    assert t2e.engine_of(model) is None
    assert_evaluates(model, x)
    assert isinstance(t2e.engine_of(model), t2e.EngineModule)
    assert (set(vars(model)), list(model.state_dict())) == (attributes, keys)
    engine, gone = weakref.ref(t2e.engine_of(model)), weakref.ref(model)
    del model
    gc.collect()
    assert (gone(), engine()) == (None, None)


def test_ten_epochs_take_one_build(builds):
    model, data = Net().to(DEVICE), torch.randn(22, 4, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(10):
        model.train()(data).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        model.epoch = epoch
        for batch in data.split(8):
            with torch.inference_mode(epoch % 2 == 0), torch.no_grad():
                actual = model.eval()(batch)
            assert_same(model(batch), actual)
    assert builds == [({"batch": (1, 8, 8)},)]


def test_every_way_of_changing_weights_is_noticed(builds):
    model, x = Net().to(DEVICE), torch.randn(5, 4, device=DEVICE)
    first, norm = model.body[0], model.body[1]
    for change in (
        lambda: None,
        lambda: first.weight.data.mul_(0.5),
        lambda: first.weight.data.copy_(first.weight.data.flip(0)),
        lambda: setattr(first.bias, "data", -first.bias.data),
        lambda: setattr(first, "weight", nn.Parameter(torch.randn(8, 4, device=DEVICE))),
        lambda: norm.running_mean.data[3:4].add_(1),
        lambda: model.load_state_dict(Net().state_dict()),
        lambda: model.body.__setitem__(3, nn.Linear(8, 3, device=DEVICE)),
        lambda: model.cpu().to(DEVICE),
    ):
        change()
        assert_evaluates(model, x)
    assert len(builds) == 1


def test_attributes_that_steer_forward_are_noticed(builds, monkeypatch):
    model, x = Net(), torch.randn(5, 4)
    changes = (
        lambda: None,
        lambda: setattr(model.settings, "gain", 3.0),
        lambda: setattr(model.body[2], "negative_slope", 0.9),
        lambda: model.plain.data.fill_(-1),
        lambda: monkeypatch.setattr(Net, "bonus", 2.0),
    )
    for change in changes:
        change()
        assert_evaluates(model, x)
    assert len(builds) == len(changes)


def test_hooks_and_training_flags(builds):
    model, x, seen = Net(), torch.randn(5, 4), []
    model.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    model.register_forward_hook(lambda _, args, result: (seen.append("own"), result + 1)[1])
    assert_evaluates(model, x)
    assert seen == ["own"] * 2
    with model.body[0].register_forward_hook(lambda _, args, result: (seen.append("inner"), -result)[1]):
        with pytest.warns(t2e.ConversionWarning, match="'body.0' has a hook"):
            assert_evaluates(model, x)
        assert seen.count("inner") == 2
    model.body[1].train()
    with torch.no_grad(), pytest.warns(t2e.ConversionWarning, match="'body.1' is in training mode"):
        model(x)
    assert model.body[1].num_batches_tracked == 1
    assert_evaluates(model, x)
    assert len(builds) == 1


def test_a_thousand_random_sizes_take_few_builds(builds):
    model = t2e.convert(module(lambda self, x: self.layer(x).mean(1), layer=nn.Linear(4, 4)), refittable=False)
    chance = random.Random(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs in PyTorch")
        for _ in range(1000):
            assert_evaluates(model, torch.randn(chance.randint(1, 64), chance.randint(1, 300), 4))
    assert 2 <= len(builds) <= 6


def test_widening_stops_where_the_model_does(builds):
    model = t2e.convert(
        module(
            lambda self, x: self.layer(x) + self.table[: x.shape[1]], layer=nn.Linear(4, 4), table=torch.randn(20, 4)
        )
    )
    for length in (6, 9, 20, 2):
        assert_evaluates(model, torch.randn(1, length, 4))
    assert builds == [({},), ({"x_1": (1, 6, 20)},)]
    with torch.no_grad(), pytest.raises(RuntimeError, match="size of tensor"):
        model(torch.randn(1, 21, 4))


def test_given_profiles_are_kept_and_other_arguments_get_their_own_engine(builds):
    model = t2e.convert(dynamic_axes={"x": {0: "n"}}, profiles={"n": (1, 2, 4)})(lambda: Net())()
    assert_evaluates(model, torch.randn(2, 4))
    assert_evaluates(model, torch.randn(3, 4), shift=1.0)
    assert_evaluates(model, x=torch.randn(4, 4))
    with pytest.warns(t2e.ConversionWarning, match="does not cover.*n=5"):
        assert_evaluates(model, torch.randn(5, 4))
    assert builds == [({"n": (1, 2, 4)},)] * 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_decorated_instance_follows_its_own_weights(clone):
    model, x = small_cnn(), torch.randn(1, 3, 8, 8)
    assert t2e.convert(model) is model
    assert_evaluates(model, x)
    twin = clone(model)
    assert (type(twin), t2e.engine_of(twin)) == (nn.Sequential, None)
    twin[0].weight.data.neg_()
    assert_evaluates(twin, x)
    assert t2e.engine_of(twin) not in (None, t2e.engine_of(model))
    assert_same(twin(x), t2e.convert(twin, x)(x))


def test_a_pickle_from_an_earlier_release_loads_and_converts():
    model, x = torch.load(ROOT / "tests/data/decorated-model.pt", weights_only=False), torch.randn(3, 4)
    expected = model(x)
    with torch.no_grad():
        assert_same(expected, model(x))
    report = t2e.engine_of(model).report
    assert report.tolerance == 2e-2
    assert report.profiles[0]["batch"][2] >= 5


def test_autocast_gives_the_types_that_pytorch_would():
    model, x = Net().to(DEVICE), torch.randn(5, 4, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_evaluates(model, x.bfloat16(), tolerance=5e-2)
    assert t2e.engine_of(model) is not None
    assert_evaluates(model, x)


def test_stale_ranges_lead_to_a_new_conversion(builds):
    model, x = t2e.convert(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), precision="fp16"), torch.randn(1, 4)
    assert_evaluates(model, x, tolerance=1e-2)
    model[1].weight.data *= 1e6
    assert_evaluates(model, x, tolerance=1e-2)
    assert (len(builds), t2e.engine_of(model).report.reduced_share) == (2, 0.5)


@pytest.mark.parametrize(
    ("target", "message"), [(5, "decorates an nn.Module"), (dict, "decorates an nn.Module"), (lambda: 1, "must return")]
)
def test_other_things_are_refused(target, message):
    with pytest.raises(t2e.InputError, match=message):
        t2e.convert(target)()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32])
def test_a_fingerprint_sees_any_one_element_and_a_swap(dtype):
    tensors = [torch.arange(size, device=DEVICE).remainder(251).to(dtype) for size in (1, 7, 40_001)]
    tensors.append(tensors[-1].clone()[1:])
    fingerprint = Fingerprint()
    seen = [fingerprint(tensors)]
    assert fingerprint(tensors) == seen[0]
    for tensor in tensors:
        for index in {0, len(tensor) // 2, len(tensor) - 1}:
            tensor[index] += 1
            seen.append(fingerprint(tensors))
    tensors[2][[8, 16_392]] = tensors[2][[16_392, 8]]
    assert len({*seen, fingerprint(tensors)}) == len(seen) + 1


def test_a_lightning_trainer_validates_on_one_engine(builds, tmp_path):
    import lightning

    errors = []

    @t2e.convert
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 2)

        def forward(self, x):
            return self.layer(x)

        def training_step(self, batch, _):
            return self(batch).square().mean()

        def validation_step(self, batch, _):
            errors.append((self(batch) - self.layer(batch)).abs().max().item())
            self.log("error", errors[-1], batch_size=len(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.3)

    loader, task = torch.utils.data.DataLoader(torch.randn(10, 4), 4), Task()
    options = {"default_root_dir": tmp_path, "logger": False, "enable_progress_bar": False, "devices": 1}
    lightning.Trainer(max_epochs=3, **options).fit(task, loader, loader)
    assert (len(builds), len(errors)) == (1, 11)
    assert max(errors) < 5e-3


DISTRIBUTED = """
import sys, torch, torch2engine as t2e
from torch import distributed, nn
distributed.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
torch.manual_seed(distributed.get_rank())
model = nn.parallel.DistributedDataParallel(t2e.convert(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))))
optimizer = torch.optim.SGD(model.parameters(), 0.5)
for _ in range(3):
    model.train()(torch.randn(6, 4)).pow(3).mean().backward()
    optimizer.step()
    with torch.no_grad():
        actual = model.eval()(torch.ones(3, 4))
    torch.testing.assert_close(actual, model.module(torch.ones(3, 4)), atol=1e-2, rtol=1e-2)
print(len(t2e.engine_of(model).engines), actual[0].tolist())
distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_distributed_processes(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        done = list(pool.map(lambda rank: python("-c", DISTRIBUTED, (tmp_path / "meeting").as_uri(), rank), (0, 1)))
    assert [each.returncode for each in done] == [0, 0], done[0].stderr[-2000:]
    results = [each.stdout.splitlines()[-1] for each in done]
    assert results[0] == results[1] and results[0].startswith("1 [")
