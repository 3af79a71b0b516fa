"""What only a GPU can show."""

import gc
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch
from torch import nn

import torch2engine as t2e
from benchmarks import models
from torch2engine._runtime.kernels import Kernels
from torch2engine._runtime.stream_state import MAX_GRAPHS

from ..cases import architectures
from ..helpers import assert_same, module, relative_error

pytestmark = pytest.mark.gpu


def converted(**options):
    torch.manual_seed(0)
    model = (
        nn.Sequential(nn.Conv1d(8, 64, 3, padding=1), nn.ReLU(), nn.Conv1d(64, 8, 1))
        .cuda()
        .eval()
        .requires_grad_(False)
    )
    axes = {"input": {0: "batch", 2: "length"}}
    profiles = [{"batch": (1, 2, 4), "length": (4, 16, 64)}, {"batch": (5, 8, 8), "length": (4, 16, 64)}]
    return model, t2e.convert(model, torch.randn(2, 8, 16).cuda(), dynamic_axes=axes, profiles=profiles, **options)


@pytest.fixture(scope="module")
def pair():
    return converted()


def graphs(fast):
    return sum(len(state._captured) for state in fast._executors[0]._states)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("name", "example", "largest", "other"),
    [
        ("resnet50", (2,), (8,), (5,)),
        ("vit_b_16", (2,), (8,), (5,)),
        ("bert", (2, 64), (8, 128), (5, 37)),
        ("hifigan", (100,), (200,), (137,)),
    ],
)
def test_full_size_models_at_other_sizes(name, example, largest, other, dtype):
    model, inputs = models.make(name, dtype)
    fast = t2e.convert(model, inputs(*example), samples=[inputs(*largest)], fallback="error")
    assert fast.backend == "tensorrt"
    for _ in range(3):
        call = inputs(*other)
        with torch.no_grad():
            error = relative_error(models.first(model(*call)), models.first(fast(*call)))
        assert error < (1e-2 if dtype == torch.float16 else 5e-3)
    print(f"{name} {dtype}: relative L2 error {error:.1e}", *fast.report.notes)


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_graphs_are_per_shape_bounded_and_optional(cuda_graphs):
    model, fast = converted(cuda_graphs=cuda_graphs)
    for length in [*range(4, 14)] * 18:
        x = torch.randn(2, 8, length).cuda()
        with torch.inference_mode(length % 2 == 0 and graphs(fast) < MAX_GRAPHS):
            assert_same(model(x), fast(x))
    assert graphs(fast) == MAX_GRAPHS * cuda_graphs


def test_among_many_shapes_only_a_frequent_or_announced_one_is_captured():
    model, fast = converted()
    inputs = [torch.randn(2, 8, length).cuda() for length in range(4, 14)]
    for x in inputs * 3:
        assert_same(model(x), fast(x))
    assert graphs(fast) == 0
    fast.warm_up(inputs[:1])
    assert graphs(fast) == 1
    for x in inputs[1:2] * 16:
        assert_same(model(x), fast(x))
    assert graphs(fast) == 2


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_call_is_ordered_on_the_current_stream_and_does_not_wait_for_it(cuda_graphs, own_stream):
    model, fast = converted(cuda_graphs=cuda_graphs)
    source = torch.randn(3, 8, 9).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        x, busy = torch.zeros_like(source), torch.cuda.Event()
        warm = [fast(x) for _ in range(3)]
        del warm
        torch.cuda._sleep(2_000_000_000)
        busy.record()
        result = fast(x.copy_(source))
        assert not busy.query()
        assert_same(model(source), result)


def test_threads_on_their_own_and_on_shared_streams(pair):
    model, fast = pair
    inputs = [torch.randn(batch, 8, length).cuda() for batch in (1, 6) for length in (5, 40)]
    expected = [model(x) for x in inputs]
    torch.cuda.synchronize()

    def work(number):
        chance = random.Random(number)
        picks = [chance.randrange(len(inputs)) for _ in range(200)]
        with torch.cuda.stream(torch.cuda.Stream() if number > 1 else None):
            results = [(fast(inputs[pick]), torch.randn(4, device="cuda"))[0] for pick in picks]
            return max(relative_error(expected[pick], result) for pick, result in zip(picks, results, strict=True))

    with ThreadPoolExecutor(12) as pool:
        assert max(pool.map(work, range(12))) < 5e-3


def test_calls_of_one_pixel_do_not_spoil_other_shapes():
    model, (example, largest) = architectures.CASES["resnet50"]()
    fast = t2e.convert(model, example, samples=[largest], verify=False)
    for shape in [(1, 3, 1, 1), (2, 3, 83, 117)]:
        x = torch.randn(shape)
        assert_same([model(x)] * 4, [fast(x) for _ in range(4)], 1e-2)


def test_tf32_is_given_up_where_it_does_not_verify():
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3)).eval()
    x = torch.randn(8, 64, 32, 32)
    fast = t2e.convert(model, x, samples=[x[:3]], tolerance=5e-5, fallback="error")
    assert "TF32 is off" in fast.report.notes[0]
    assert (fast.report.precision, fast.report.tolerance) == ("float32", 5e-5)
    assert_same(model(x[:5]), fast(x[:5]), 5e-5)


def test_a_second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model, fast = converted(device="cuda:1")
    x = torch.randn(3, 8, 9).cuda()
    for result in [fast(x) for _ in range(3)]:
        assert (result.device.index, torch.cuda.current_device()) == (1, 0)
        assert_same(model(x), result)


def used():
    """torch's GPU memory and the process's host memory, in MiB."""
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated() / 2**20, psutil.Process().memory_info().rss / 2**20


def test_memory_is_flat_over_10000_calls_and_returns():
    def calls(fast, count):
        for _ in range(count):
            fast(torch.empty(chance.choice([1, 3, 5, 8]), 8, chance.randrange(4, 64, 12), device="cuda"))

    chance = random.Random(0)
    converted()
    gc.collect()
    before = used()
    model, fast = converted()
    calls(fast, 1000)
    warm = used()
    calls(fast, 10_000)
    after = used()
    del model, fast
    deleted = used()
    print(f"GPU and host MiB: before {before}, warm {warm}, after 10,000 calls {after}, deleted {deleted}")
    assert warm[0] > before[0] >= deleted[0]
    assert after[0] - warm[0] < MAX_GRAPHS * 2 * (8 * 8 * 64 * 4) / 2**20  # Other shapes may hold the graphs by now.
    assert after[1] - warm[1] < 8
    assert deleted[1] - before[1] < max(64, 0.1 * (warm[1] - before[1]))


def test_a_slow_engine_does_not_look_for_new_kernels_at_every_call(pair):
    kernels = Kernels(pair[1]._executors[0]._loaded.kernels.factory)
    with mock.patch.object(kernels, "factory", wraps=kernels.factory) as factory:
        for seconds in (0.2, 0.21, 0.19, 0.2):
            kernels.after_run(seconds)
        assert factory.serialized.call_count == 1
        kernels.after_run(0.7)
        assert factory.serialized.call_count == 2


def test_a_new_shape_keeps_its_kernels_but_not_the_compilers_memory():
    """TensorRT-RTX's compiler takes 32 MB for each kernel. How often that is freed depends on the host's speed."""
    _, fast = converted()
    kernels, marks = fast._executors[0]._loaded.kernels, []
    for length in range(17, 64):
        before = id(kernels.factory)
        fast(torch.empty(3, 8, length, device="cuda"))
        if id(kernels.factory) != before:
            marks.append((length, round(used()[1])))
    print(f"lengths after which the compiler's memory was freed, and host MiB: {marks}")
    (first, least), (last, most) = marks[0], marks[-1]
    assert last - first >= 25
    assert most - least < (last - first) * 4


def test_the_plans_of_many_shapes_are_freed_and_results_stay_right(monkeypatch):
    monkeypatch.setattr("torch2engine._runtime.kernels.MOST_SHAPES", 40)
    model = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 48), nn.ReLU(), nn.Linear(48, 24)).cuda()
    fast = t2e.convert(model, samples=[torch.randn(n, 64, device="cuda") for n in (8, 400)], fallback="error")
    kernels, usual, factories = fast._executors[0]._loaded.kernels, torch.randn(8, 64, device="cuda"), []
    for rows in range(9, 209):
        for x in (torch.randn(rows, 64, device="cuda"), usual):
            assert_same(model(x), fast(x), 5e-3)
        factories.append(id(kernels.factory))
        assert len(kernels.shapes) <= 40
    assert sum(one != other for one, other in itertools.pairwise(factories)) >= 4


def test_graphs_that_work_in_place_give_each_call_its_own_result():
    model, fast = converted()
    inputs, kept = [torch.randn(2, 8, 16, device="cuda") for _ in range(3)], []
    for call in range(90):
        x = inputs[call % 3].normal_()
        x = {7: x.transpose(1, 2).contiguous().transpose(1, 2), 8: x.cpu(), 9: torch._neg_view(x)}.get(call % 10, x)
        kept = [*kept[-2:], (model(x.cuda()).cpu(), fast(x))]
        for expected, actual in kept:
            assert_same(expected, actual)
    assert any(graph._in_place for state in fast._executors[0]._states for graph in state._captured.values())


def test_8_threads_on_their_own_streams_for_100000_calls_of_mixed_shapes():
    model, fast = converted()
    shapes = [(batch, 8, length) for batch in (1, 3, 6) for length in (5, 16, 40, 64)]
    inputs = [[torch.randn(shape, device="cuda") for shape in shapes] for _ in range(8)]
    expected = [[model(x) for x in own] for own in inputs]
    torch.cuda.synchronize()

    def work(number):
        chance, worst, pending = random.Random(number), 0.0, [[] for _ in shapes]
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(25):
                for pick in chance.choices(range(len(shapes)), k=500):
                    pending[pick].append(fast(inputs[number][pick]))
                for want, results in zip(expected[number], pending, strict=True):
                    worst = max(
                        worst, ((torch.stack(results) - want).abs().max() / want.abs().max()).nan_to_num(9).item()
                    )
                    results.clear()
        return worst

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(work, range(8))) < 1e-2


def test_running_out_of_memory_in_a_call_leaves_the_module_usable():
    model = module(lambda self, x: x[:, None] * self.row, row=torch.randn(1 << 20))
    fast = t2e.convert(model, torch.ones(1), dynamic_axes={"x": [0]}, profiles={"x_0": (1, 1, 200)}, verify=False)
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + (100 << 20)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        held = []
        with pytest.raises(torch.OutOfMemoryError):  # Segments that are partly in use stay cached, with their gaps.
            held.extend(torch.empty(100 << 20, device="cuda") for _ in range(50))
        with pytest.raises(t2e.EnvironmentProblem, match="ran out of memory") as caught:
            fast(torch.ones(200))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert isinstance(caught.value, torch.OutOfMemoryError)
    assert_same(model(torch.ones(3)), fast(torch.ones(3)))


@pytest.mark.slow
def test_running_out_of_memory_in_a_build_leaves_the_process_usable():
    """It takes all of the GPU's memory, so it cannot run beside other tests."""
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    hog = torch.empty(torch.cuda.mem_get_info()[0] - (64 << 20), dtype=torch.uint8, device="cuda")
    with pytest.raises(t2e.EnvironmentProblem, match="ran out of memory during the build"):
        t2e.convert(model, x)
    del hog
    torch.cuda.empty_cache()
    assert_same(model(x), t2e.convert(model, x)(x))
