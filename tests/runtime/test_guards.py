"""Range guards: calls with an index out of range, an overflow or gross clipping are refused, and no others are."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._core.calls.spec import DATA_CHECK, OutOfRange
from torch2engine._runtime.on_onnxruntime import CpuSession

from ..helpers import DEVICE, assert_same, graph, module

pytestmark = pytest.mark.filterwarnings("ignore::torch2engine.ConversionWarning")

INF = float("inf")
# Without a GPU, an engine would only be built and never run.
QUICK = {"backend": "auto" if DEVICE == "cuda" else "onnxruntime", "simplify": False, "fallback": "error"}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def assert_trips(fast, *args, match):
    with pytest.raises(OutOfRange, match=match):
        fast(*args)
        fast.synchronize()


def assert_right(model, fast, *args, tolerance=1e-2):
    assert_same(model(*args), fast(*args), tolerance)
    fast.synchronize()


def range_guards(fast):
    return [guard for guard in fast._program.engine_spec.checks if guard.is_on_range]


def positive(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    nn.init.uniform_(layer.weight, 0.05, 0.1)
    return layer


def ids(*values):
    return torch.tensor([values])


# Indices


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_token_ids_outside_the_vocabulary_are_refused(exporter):
    model = nn.Embedding(128, 4)
    fast = t2e.convert(model, ids(1, 2, 3), exporter=exporter, **QUICK)
    for token in (-1, -100, -129, 128, 2**32 + 1):
        assert_trips(fast, ids(1, token, 3), match="Gather .*out of range for an axis of size 128")
    assert_right(model, fast, ids(0, 127, 3))


@pytest.mark.parametrize(
    ("forward", "lowest"),
    [
        (lambda self, x, i: x[i], -5),
        (lambda self, x, i: x[torch.arange(2), i], -5),
        (lambda self, x, i: x[None, :, :3][..., i, torch.arange(2)], -5),
        (lambda self, x, i: x.index_put((i,), x[:2] * 2), -5),
        (lambda self, x, i: x.index_put((torch.arange(2), i), x[0, :2], accumulate=True), -5),
        (lambda self, x, i: x.index_add(0, i, x[:2]), 0),
        (lambda self, x, i: x.scatter_reduce(1, i[None], x, "amax"), 0),
        (lambda self, x, i: x.scatter(1, i[None], 7.0), 0),
        (lambda self, x, i: (x * 2).scatter_(1, index=i[None], src=x[:1, :2]), 0),
        (lambda self, x, i: x.index_select(1, i), 0),
        (lambda self, x, i: x.gather(0, i[None]), 0),
        (lambda self, x, i: nn.functional.one_hot(i, 5) * x[0], 0),
        (lambda self, x, i: x[i.float().round().long()], -5),
    ],
)
def test_negative_indices_are_legal_where_pytorch_takes_them(forward, lowest):
    model, x = module(forward), torch.randn(5, 5)
    fast = t2e.convert(model, (x, torch.tensor([1, 2])), **QUICK)
    for bad in (lowest - 1, 5):
        assert_trips(fast, x, torch.tensor([1, bad]), match="index that is out of range")
    assert_right(model, fast, x, torch.tensor([lowest, 4]))


def test_index_add_refuses_a_negative_index_with_the_dynamo_exporter():
    model, x = module(lambda self, x, i: x.index_add(0, i, x[:2])), torch.randn(5, 5)
    fast = t2e.convert(model, (x, torch.tensor([1, 2])), exporter="dynamo", **QUICK)
    assert_trips(fast, x, torch.tensor([1, -1]), match="index that is out of range")
    assert_right(model, fast, x, torch.tensor([4, 4]))


def test_an_index_is_held_to_the_size_that_its_axis_has_in_this_call():
    model = module(lambda self, x, i: x[i])
    sizes = {"dynamic_axes": {"x": {0: "rows"}}, "profiles": {"rows": (2, 4, 8)}}
    fast = t2e.convert(model, (torch.randn(4, 3), torch.tensor([1])), **sizes, **QUICK)
    assert_right(model, fast, torch.randn(8, 3), torch.tensor([7]))
    assert_trips(fast, torch.randn(7, 3), torch.tensor([7]), match="out of range")


def test_guards_on_scalars_build():
    def forward(self, i, scale):
        return self.layer(self.table(i)[None] * scale).sum()

    model = module(forward, table=nn.Embedding(9, 4), layer=nn.Linear(4, 4))
    fast = t2e.convert(model, (torch.tensor(3), torch.tensor(2.0)), precision="fp16", simplify=False)
    assert (len(fast.engines), len(fast.report.attempts)) == (1, 1)
    assert_trips(fast, torch.tensor(9), torch.tensor(2.0), match="index")
    assert_trips(fast, torch.tensor(3), torch.tensor(1e6), match="overflow")


def test_a_graph_with_nothing_to_guard_gets_no_guard_and_the_option_removes_them():
    ranked = module(lambda self, x: x.gather(1, self.layer(x).topk(2).indices), layer=nn.Linear(4, 4))
    assert not range_guards(t2e.convert(ranked, torch.randn(2, 4), **QUICK))
    assert not range_guards(t2e.convert(nn.Embedding(9, 4), ids(1), guards=False, **QUICK))
    with pytest.raises(t2e.InputError, match="guards='no' is not allowed"):
        t2e.convert(ranked, torch.randn(2, 4), guards="no")


def test_range_guards_work_beside_a_branch_on_the_data():
    model = module(lambda self, i: self.table(i) if i.sum() > 0 else -self.table(i), table=nn.Embedding(9, 4))
    fast = t2e.convert(model, ids(1, 2), **{**QUICK, "fallback": "torch"})
    with pytest.raises(OutOfRange):
        fast(ids(1, 9))
    assert_right(model, fast, ids(0, 0))
    assert_right(model, fast, ids(8, 0))


# Reduced precision


@pytest.mark.parametrize(
    "ending",
    [torch.tanh, lambda y: y.argmax(1), lambda y: y.clamp(-1, 1), lambda y: y > 0, lambda y: y.softmax(1), torch.neg],
)
def test_an_overflow_does_not_hide_behind_the_last_layer(ending):
    model, x = module(lambda self, x: ending(self.layer(x)), layer=positive(32, 8)), torch.full((2, 32), -1e4)
    x[0, 0] = 7e4
    example = torch.randn(2, 32)
    fast = t2e.convert(model, example, precision="fp16", **QUICK)
    assert fast.report.reduced_share == 1
    assert_trips(fast, x, match="overflows float16")
    assert_right(model, fast, example)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.ReLU6])
def test_an_overflow_does_not_hide_between_layers(activation):
    model = nn.Sequential(positive(32, 8), positive(8, 8), activation(), nn.Linear(8, 4))
    fast = t2e.convert(model, torch.randn(2, 32), precision="fp16", **QUICK)
    assert_trips(fast, torch.full((2, 32), -5e4), match="overflows float16 before (Tanh|Relu|Clip)")
    assert_right(model, fast, torch.full((2, 32), 1e4))


def test_a_deep_network_gets_a_limit_on_its_input_and_not_a_guard_on_each_layer():
    model = nn.Sequential(*(layer for _ in range(8) for layer in (positive(24, 24), nn.ReLU())))
    fast = t2e.convert(model, torch.rand(2, 24), precision="fp16", **QUICK)
    assert len(range_guards(fast)) == 2
    assert_trips(fast, torch.full((2, 24), 5e3), match="overflow")
    assert_right(model, fast, 100 * torch.rand(2, 24))


def test_masks_and_missing_values_trip_nothing():
    def attend(self, x, mask, hidden):
        weights = (self.query(x) @ self.key(x).mT + mask).softmax(-1)
        y = self.out(weights @ x)
        pooled = y.masked_fill(hidden, -INF).amax(1)
        return y.masked_fill(hidden, -INF), self.head(pooled), y.relu().log()

    model = module(attend, **{name: nn.Linear(8, 8) for name in ("query", "key", "out", "head")})
    x, hidden = torch.randn(2, 4, 8), torch.zeros(2, 4, 1, dtype=torch.bool)
    fast = t2e.convert(model, (x, torch.zeros(4, 4), hidden), precision="fp16", verify=False, **QUICK)
    assert range_guards(fast)
    hidden[:, 3] = True
    for lowest in (-INF, torch.finfo().min):
        call = x, torch.full((4, 4), lowest).triu(1), hidden
        assert_same(model(*call)[:2], fast(*call)[:2], 1e-2)
    x[0, 0, 0] = torch.nan
    assert_same(model(*call)[1][1], fast(*call)[1][1], 1e-2)
    fast.synchronize()


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_gross_clipping_does_not_pick_the_wrong_class(precision):
    model = module(lambda self, x: self.layer(x).argmax(1), layer=nn.Linear(32, 32, bias=False))
    model.layer.weight.copy_(torch.eye(32))
    samples, x = [3 * torch.eye(32)[n::4] for n in range(4)], torch.zeros(8, 32)
    x[:, 3], x[:, 7] = 20, 90
    fast = t2e.convert(model, samples=samples, precision=precision, **QUICK)
    with pytest.raises(OutOfRange, match="4 times the largest in calibration"):
        fast(x)  # An integer output cannot be NaN, so the call itself raises.
    assert_right(model, fast, samples[1])


@pytest.mark.parametrize("precision", ["fp16", "int8", "fp8"])
def test_no_guard_trips_on_1000_inputs_like_the_samples(precision):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    laplace = torch.distributions.Laplace(0.0, 1.0)
    samples = list(laplace.sample((4, 8, 32)))
    fast = t2e.convert(model, samples=samples, precision=precision, **QUICK)
    assert range_guards(fast)
    assert all(fast(x).isfinite().all() for x in (*samples, *laplace.sample((1000, 8, 32))))
    fast.synchronize()


# Around the engine


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A model, its module with a real engine, and that module's file."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 8), nn.Tanh()).requires_grad_(False)
    sizes = {"dynamic_axes": {"input": {0: "batch"}}, "profiles": {"batch": (1, 1, 4)}}
    fast = t2e.convert(model, ids(1, 2, 3), precision="fp16", cache=False, **sizes)
    fast.save(path := tmp_path_factory.mktemp("words") / "words.t2e")
    return model, fast, path


def test_the_graph_fills_its_outputs_with_nan(words):
    session = CpuSession(words[1].engines[0].graph)
    good, bad = (session.run([np.array([[1, token, 3]])]) for token in (49, 50))
    assert good[DATA_CHECK] == 0 and np.isfinite(good["output"]).all()
    assert bad[DATA_CHECK] > 0 and np.isnan(bad["output"]).all()


def test_loaded_modules_keep_their_guards(words):
    model, _, path = words
    assert_trips(t2e.load(path), ids(1, 50, 3), match="out of range")
    if DEVICE == "cuda":
        pytest.importorskip("pycuda")
    on_arrays = t2e.load_numpy(path)
    with pytest.raises(OutOfRange):
        on_arrays(np.array([[1, 50, 3]]))
    assert_same(model(ids(1, 49, 3)), on_arrays(np.array([[1, 49, 3]])), 1e-2)


def test_a_raw_plan_has_only_the_models_inputs_and_outputs(words, tmp_path):
    model, fast, _ = words
    engine = fast.engines[0]
    engine.save(tmp_path / "words.plan")
    raw = (tmp_path / "words.plan").read_bytes()
    assert DATA_CHECK.encode() in engine.stored_plan.read() and DATA_CHECK.encode() not in raw
    assert raw == engine.plan
    assert [value.name for value in engine.graph.model.graph.output] == ["output"]
    results = CpuSession(engine.unguarded.graph).run([np.array([[1, 49, 3]])])
    assert list(results) == ["output"]
    assert_same(model(ids(1, 49, 3)), results["output"], 1e-2)


def test_without_range_guards_a_graph_keeps_its_other_guards():
    model = module(lambda self, i: self.table(i) if i.sum() > 0 else -self.table(i), table=nn.Embedding(9, 4))
    guarded = t2e.convert(model, ids(1, 2), **QUICK)._program.parts[0].graph
    session = CpuSession(guarded.without_range_guards())
    assert [session.run([np.array([row])])[DATA_CHECK].item() for row in ([1, 2], [0, 0])] == [0, 1]


def test_an_old_opset_gets_guards_too():
    text = "g (float[3, 2] x, int64[2] i) => (float[2, 2] y) { y = Gather(x, i) }"
    fast, x = t2e.convert(graph(text, opset=9), opset=9, **QUICK), torch.randn(3, 2)
    assert_trips(fast, x, torch.tensor([0, 3]), match="out of range")
    assert_same(x[[0, 2]], fast(x, torch.tensor([0, 2])))


@pytest.mark.gpu
def test_a_tripped_guard_gives_nan_and_raises_at_the_same_threads_next_call(words):
    model, fast, _ = words
    good, bad = ids(1, 49, 3).cuda(), ids(1, 50, 3).cuda()
    for _ in range(8):  # Directly, and then as CUDA graphs.
        assert fast(bad).isnan().all()
        with ThreadPoolExecutor(1) as other:
            assert_same(model(good.cpu()), other.submit(fast, good).result(), 1e-2)
        assert_same(model(good.cpu()), copy.deepcopy(fast)(good), 1e-2)
        with pytest.raises(OutOfRange, match="previous call tripped a guard"):
            fast(good)
        assert_same(model(good.cpu()), fast(good), 1e-2)
    assert any(state._captured for state in fast._executors[0]._states)
    fast.synchronize()


@pytest.mark.gpu
def test_a_call_does_not_wait_for_its_own_guards(words):
    fast, good, busy = words[1], ids(1, 49, 3).cuda(), torch.cuda.Event()
    fast.warm_up([good])
    torch.cuda._sleep(2_000_000_000)
    busy.record()
    fast(good)
    assert not busy.query()
    fast.synchronize()
    assert busy.query()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_call_inside_the_users_capture_is_refused_and_cuda_works_afterwards(words):
    model, fast, _ = words
    good = ids(1, 49, 3).cuda()
    fast(good)
    for attempt in (lambda: fast(good), fast.synchronize):
        with pytest.raises(t2e.InputError, match="while one is captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            attempt()
    assert torch.randn(4, device="cuda").isfinite().all()
    assert_same(model(good.cpu()), fast(good), 1e-2)


@pytest.mark.slow
def test_guards_cost_no_static_profile():
    model = nn.Sequential(nn.Embedding(5000, 256), nn.Linear(256, 8))
    fast = t2e.convert(model, samples=[ids(1, 2, 3), ids(1, 2, 3, 4, 5)], precision="fp16")
    assert range_guards(fast) and fast.report.static_speed_at


@pytest.mark.parametrize(
    "between",
    [
        lambda y, keep: y.masked_fill(keep == 0, -INF).softmax(-1),
        lambda y, keep: (y + torch.zeros_like(keep).masked_fill(keep == 0, -INF)).softmax(-1),
        lambda y, keep: y * keep / keep.sum(-1, keepdim=True),
        lambda y, keep: y * keep.sum(-1, keepdim=True).log(),
    ],
)
def test_a_nan_that_the_model_makes_itself_is_no_overflow(between):
    def forward(self, x, keep):
        return self.last(between(self.first(x), keep)).nan_to_num(0, 0, 0)

    model, keep = module(forward, first=positive(32, 32), last=positive(32, 8)), torch.ones(4, 32)
    fast = t2e.convert(model, (torch.randn(4, 32), keep), precision="fp16", **QUICK)
    assert_right(model, fast, torch.randn(4, 32), keep.index_fill(0, torch.tensor(1), 0))
    assert_trips(fast, torch.full((4, 32), 7e4), keep, match="overflow")
