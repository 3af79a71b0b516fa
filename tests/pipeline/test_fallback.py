"""What cannot be converted stays in PyTorch."""

import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._runtime.pytorch.hybrid import ENGINE_CALLS

from ..cases import small_models
from ..helpers import assert_same, module

pytestmark = pytest.mark.filterwarnings("ignore:Part of the model")
TRACED = {"exporter": "torchscript"}


def unexportable():
    return module(lambda self, x: torch.special.bessel_j0(x))


def sandwich():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), unexportable(), nn.Linear(8, 2)).eval()


def test_the_largest_parts_become_engines_and_the_whole_saves_and_loads(tmp_path):
    model = sandwich()
    with pytest.warns(t2e.ConversionWarning, match="stays in PyTorch") as caught:
        fast = t2e.convert(model, samples=[torch.randn(2, 4), torch.randn(5, 4)], **TRACED)
    assert (len(caught), len(fast.engines), fast.report.engine_share) == (1, 2, 1.0)
    assert [(part["submodule"], "bessel_j0" in part["reason"]) for part in fast.report.left_in_torch] == [("3", True)]
    fast.save(tmp_path / "m.t2e")
    x = torch.randn(1, 4)
    for converted in (fast, t2e.load(tmp_path / "m.t2e", model=sandwich())):
        assert_same(model(x), converted(x))
    with pytest.raises(t2e.InputError, match="batch=6"):
        fast(torch.randn(6, 4))
    with pytest.raises(t2e.LoadError, match="model=the_model"):
        t2e.load(tmp_path / "m.t2e")
    with pytest.raises(t2e.LoadError, match="not the architecture"):
        t2e.load(tmp_path / "m.t2e", model=nn.Linear(4, 2))


def test_a_sequential_with_a_constructor_of_its_own():
    class Block(nn.Sequential):
        def __init__(self, width):
            super().__init__(nn.Linear(4, width), nn.Linear(width, width), unexportable())

    model, x = Block(3).eval(), torch.randn(2, 4)
    assert_same(model(x), t2e.convert(model, x, **TRACED)(x))


def test_the_share_counts_what_stays():
    model = module(
        lambda self, x: torch.special.bessel_j0(self.layer(x)) @ self.matrix,
        layer=nn.Linear(4, 4),
        matrix=torch.randn(4, 12),
    )
    assert t2e.convert(model, torch.randn(2, 4), **TRACED).report.engine_share == 0.25


def test_nothing_in_an_engine_is_an_error():
    with pytest.raises(t2e.ExportError, match="nothing would run in an engine"):
        t2e.convert(unexportable(), torch.randn(3), **TRACED)


def test_a_part_that_fails_to_build_stays():
    model = nn.Sequential(nn.Linear(4, 8), module(lambda self, x: torch.fft.rfft(x, 2**22).abs())).eval()
    x = torch.randn(2, 4)
    fast = t2e.convert(model, x, **TRACED)
    assert [(part["submodule"], part["reason"][:3]) for part in fast.report.left_in_torch] == [("1", "DFT")]
    assert_same(model(x), fast(x))


def test_an_inner_size_that_data_decides_stays_dynamic_though_the_samples_agree():
    model = module(lambda self, x: self.head(torch.special.bessel_j0(x[x[:, 0] > 0])), head=nn.Linear(4, 2))
    signs = torch.tensor([1.0, 1, 1, -1, -1, -1, -1, -1])[:, None]
    fast = t2e.convert(model, torch.rand(8, 4) * signs, **TRACED)
    ((low, _, high),) = fast.engines[0].graph.engine_spec.profiles[0].values()
    assert low == 1 and high >= 8
    for x in (torch.rand(8, 4), -torch.rand(8, 4)):
        assert_same(model(x), fast(x))


@pytest.mark.parametrize("name", ["python_time_loop", "value_branch", "shape_branch_pad"])
def test_python_loops_and_branches_give_the_right_answer(name):
    model, samples = small_models.CASES[name]()
    fast = t2e.convert(model, samples=samples, **TRACED)
    assert fast.engines
    for sample in (*samples, (samples[1][0][:1],)):
        assert_same(model(*sample), fast(*sample))


def test_no_proposals_is_another_branch_even_where_it_stops_the_engine():
    def forward(self, x):
        kept = self.head(x[x[:, 0] > 0])
        return kept.reshape(kept.shape[0], -1, 2).sum(1) if kept.shape[0] > 0 else kept[:, :2]

    model, x = module(forward, head=nn.Linear(4, 4)), torch.rand(5, 4) + 1
    fast = t2e.convert(model, x)
    assert fast.report.engine_share == 1
    for call in (-x, x, -x):
        assert_same(model(call), fast(call))
    with pytest.raises(t2e.InputError, match="fixed at 5"):
        fast(x[:2])


def padding_model(compute):
    def forward(self, x):
        if x.shape[2] % 4:
            x = nn.functional.pad(x, (0, 4 - x.shape[2] % 4), value=1)
        return compute(self, x)

    return module(forward, first=nn.Conv1d(2, 3, 4, 4), second=nn.Conv1d(3, 3, 1))


def runs_on_an_engine(fast, x):
    token = ENGINE_CALLS.set(calls := [])
    fast(x)
    ENGINE_CALLS.reset(token)
    return bool(calls)


UNPADDED = [torch.linspace(-1, 1, 2 * length).view(1, 2, length) for length in (8, 32)]


def test_samples_that_all_skip_the_padding_give_engines_for_padded_sizes_too():
    model = padding_model(lambda self, x: self.second(self.first(x).relu()))
    fast = t2e.convert(model, samples=UNPADDED, **TRACED)
    assert fast.report.engine_share == 1
    for length in (8, 13, 20, 31):
        x = torch.randn(1, 2, length)
        assert_same(model(x), fast(x))
        assert runs_on_an_engine(fast, x)
    with pytest.raises(t2e.VerificationError, match="% 4"):
        t2e.convert(model, samples=UNPADDED, fallback="error", **TRACED)


def with_work_outside_the_submodules(self, x):
    return self.second(nn.functional.conv1d(x, self.first.weight, stride=4))


def with_a_result_that_hides_its_source(self, x):
    """The second layer's engine gives a tensor without this attribute."""
    result = self.second(self.first(x))
    return result * result.scale


@pytest.mark.parametrize("compute", [with_work_outside_the_submodules, with_a_result_that_hides_its_source])
def test_where_parts_do_not_serve_the_samples_path_gets_one_engine(compute):
    model = padding_model(compute)
    model.second.register_forward_hook(lambda layer, inputs, result: setattr(result, "scale", 2))
    fast = t2e.convert(model, samples=UNPADDED, **TRACED)
    assert (len(fast.engines), fast.report.engine_share) == (1, 1)
    for length in (8, 13, 20, 31):
        x = torch.randn(1, 2, length)
        assert_same(model(x), fast(x))
        assert runs_on_an_engine(fast, x) == (length % 4 == 0)
