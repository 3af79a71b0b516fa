"""torch functions that the TorchScript exporter lacks or gets wrong. Each is traced on other data than it meets."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import torch2engine as t2e

from ...helpers import assert_converts, assert_same, module, randomize

ROWS = st.integers(2, 9)
DIMS = st.sampled_from([0, 1, -1])
EDGES = torch.tensor([0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, -2.5, 3, -7])


def tame_and_awkward(rows):
    """Small positive numbers, and then zeros, ties and negative ones."""
    return torch.rand(rows + 3, 5) * 0.8 + 0.1, EDGES[torch.randint(len(EDGES), (rows, 12))]


def integers(rows):
    return torch.randint(1, 5, (rows + 3, 5)), torch.randint(-4, 5, (rows, 12))


@given(ROWS)
def test_functions_of_one_number(rows):
    def function(x):
        plain = [
            "sinh",
            "cosh",
            "asinh",
            "deg2rad",
            "rad2deg",
            "erfc",
            "exp2",
            "expm1",
            "frac",
            "i0",
            "sinc",
            "trunc",
            "sgn",
            "signbit",
        ]
        return (
            *(getattr(x, name)() for name in plain),
            *((x.abs() + 1).acosh(), (x / 8).atanh(), (x * 1e-9).expm1(), torch.special.ndtr(x)),
            *((1 / x).isposinf(), (1 / x).isneginf(), F.threshold(x, 0.5, 3.0), F.logsigmoid(x * 100)),
            F.softplus(x, 2, 1),
        )

    assert_converts(function, *tame_and_awkward(rows))


@given(ROWS)
@example(9)
def test_functions_of_two_numbers(rows):
    def function(x):
        y = x.flip(1)
        return (
            *(x.atan2(y), x.hypot(y), x.copysign(y), x.ldexp(y), x.xlogy(y.abs()), x.heaviside(y)),
            *(x.abs().log().logaddexp(y.abs().log()), x.log().fmax(y.log()), x.log().fmin(y.log())),
            *((1 / x).isclose(y, atol=0.6), x.addcdiv(y, y.abs() + 1, value=2), F.pairwise_distance(x, x)),
        )

    assert_converts(function, *tame_and_awkward(rows))


@given(ROWS, st.sampled_from([2, 3, -4]))
def test_floor_division_rounds_negative_numbers_down(rows, divisor):
    def function(x):
        n, y = x.shape[1], x.clone()
        y //= divisor
        return x // divisor, y, -7 // (x.abs() + 1), x.float() // 0.75, x + (8 - n) // 3 + n // 2

    assert_converts(function, *integers(rows))


@given(ROWS, DIMS)
def test_operands_that_torch_converts_first(rows, dim):
    def function(x):
        return (x / 8).any(dim), (x / 8).all(), (x > 0).cumsum(dim), x.sigmoid(), x.exp(), x.clamp(-1.5, 1.5)

    assert_converts(function, *integers(rows))


@given(ROWS, DIMS, st.integers(-2, 2))
def test_rearranging(rows, dim, offset):
    def function(x):
        return (
            *(x.mT, x.ravel(), x.fliplr(), x.flipud(), x.rot90(offset), x.roll(offset * 7), x.roll(x.shape[1], 0)),
            *(x.diff(1, dim), x.diff(2, prepend=x[:, :1]), x.diag(offset), x[0].diag(offset), x.narrow(dim, -2, 2)),
            *(torch.dstack([x, x]), torch.column_stack([x[:, 0], x]), x.clone().fill_diagonal_(9)),
            *(x.take_along_dim(x[:1].argsort(dim) - 1, dim), torch.cartesian_prod(x[0], x[:, 0])),
            *(x[None].movedim((0, 1), (-1, 0)), F.channel_shuffle(x[:, :4, None], 2), x[:2, :2].contiguous().kron(x)),
            torch.nn.utils.rnn.pad_sequence([x[x[:, 0] > 0], x[1:]], bool(dim), -1),
        )

    assert_converts(function, torch.randn(rows + 3, 5), torch.randn(rows + 1, 12))


@pytest.mark.slow
@given(ROWS, DIMS, st.integers(1, 30))
def test_finding_and_counting(rows, dim, size):
    def function(x):
        return (
            *(x.argwhere(), x.count_nonzero(dim), (x > 2).nonzero_static(size=size), F.one_hot(x.abs())),
            *(torch.unravel_index(x.abs() * 2, x.shape), torch.isin(x, x[0, :3] + 1), x.mode(dim).values),
            torch.isin(x, torch.arange(-130, 2, 2, device=x.device), invert=True),
            *(x.unique_consecutive(True, True), (x[:, :2] > 0).long().unique_consecutive(dim=0)),
            *(torch.triu_indices(*x.shape, 1), x.sort(stable=True, dim=dim).values),
            *(x.gather(dim, x.argsort(stable=True, dim=dim, descending=True)), x[:1].masked_select(x > 0)),
        )

    assert_converts(function, *integers(rows))


@given(ROWS, DIMS, st.booleans())
def test_statistics_that_skip_nan(rows, dim, keep):
    def function(x):
        y = x.masked_fill(x < 0, math.nan)
        return y.nansum(dim, keep), y.nanmean(dim, keep), y.nansum(), y.nanmedian(dim, keep).values

    assert_converts(function, *tame_and_awkward(rows))


@given(ROWS, st.sampled_from([1, 3, math.inf]))
def test_layers(rows, p):
    weight = torch.randn(3, 4, 2)

    def function(x):
        pooled = x[:2].index_reduce(0, (x[:, 0] > 0).long(), x, "amax", include_self=False)
        mixed = F.bilinear(x[:, :4], x[:, 3:5], weight.to(x.device))
        counted = x.index_put((x > 0.5,), x.new_ones(()), accumulate=True)
        chance = torch.distributions.Normal(x, 2.0).log_prob(x * 2)
        return torch.cdist(x, x + 1, p), F.rms_norm(x[:, :4], (4,)), pooled, mixed, counted, chance, x.inner(x)

    assert_converts(function, *tame_and_awkward(rows))


@given(st.integers(1, 4), st.booleans())
@example(3, True)
def test_more_linear_algebra(size, upper):
    def function(a):
        return (
            *(*torch.linalg.slogdet(a.flip(1)), a.logdet(), a.matrix_power(size + 2), a.matrix_power(1 - size)),
            *(torch.linalg.solve_triangular(a, a.mT, upper=upper), a.mT.cholesky_solve(a, upper)),
        )

    assert_converts(function, *(torch.randn(n, size, size) * 0.3 + 3 * torch.eye(size) for n in (5, 6)))


@given(st.integers(1, 6), st.integers(1, 6), st.sampled_from(["reduced", "complete"]))
@example(3, 3, "reduced")
def test_qr(height, width, mode):
    tame, awkward = (torch.randn(n, height, width) for n in (3, 5))
    awkward[0], awkward[1] = awkward[0].triu(), 0
    assert_converts(lambda a: tuple(torch.linalg.qr(a, mode)), tame, awkward)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_log1p_keeps_small_numbers(exporter):
    def function(x):
        return x.log1p(), (x / 30).log1p(), (x * 1e-9).log1p()

    assert_converts(function, *tame_and_awkward(4), exporter=exporter)


@given(ROWS)
def test_special_functions_element_by_element(rows):
    def function(x):
        return x.lgamma(), torch.special.digamma(x), x.erfinv()

    spread = torch.cat([torch.logspace(-30, 30, 61), 1 - torch.logspace(-7, 0, 40), torch.randn(rows * 20) * 5])
    x = torch.cat([spread, -spread, EDGES, torch.tensor([math.inf, -math.inf, math.nan])])
    fast = assert_converts(function, torch.rand(rows), x)
    for want, got in zip(function(x), fast(x), strict=True):
        torch.testing.assert_close(got.cpu(), want, rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("look_up", [F.embedding, F.embedding_bag])
def test_max_norm_shortens_rows_that_no_sample_looked_up(look_up, exporter):
    model = module(
        lambda self, ids: look_up(ids, self.table.clone(), max_norm=2.0, norm_type=1.0), table=torch.randn(20, 4)
    )
    fast = assert_converts(model, torch.randint(5, (2, 3)), exporter=exporter)
    ids = torch.randint(5, 20, (2, 3))
    assert_same(model(ids), fast(ids))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@given(st.sampled_from([None, 2, -1]), st.booleans(), st.integers(1, 5))
def test_bags_of_embeddings(mode, padding, ends_at_last, width):
    def forward(self, ids, offsets, grid):
        weights = ids.float().cos() if mode == "sum" else None
        return self.bags(ids, offsets, weights), self.bags(grid)

    bags = torch.nn.EmbeddingBag(4, width, mode=mode, padding_idx=padding, include_last_offset=ends_at_last)
    calls = [
        (torch.randint(4, (offsets[-1] + 2 * (not ends_at_last),)), torch.tensor(offsets), torch.randint(4, shape))
        for offsets, shape in (([0, 3, 7], (2, 3)), ([0, 0, 4, 4, 5, 19], (9, 2)))
    ]
    assert_converts(randomize(module(forward, bags=bags)), *calls)


def test_distances_of_rows_past_the_limit_are_refused():
    with pytest.raises(t2e.ExportError, match="limited to rows of 1024"):
        assert_converts(lambda x: torch.cdist(x, x, 1), torch.randn(3, 1025))


@pytest.mark.parametrize(("width", "exporter"), [(1024, "torchscript"), (1025, "dynamo")])
def test_a_bilinear_layer_past_the_limit_is_left_to_the_other_exporter(width, exporter):
    fast = assert_converts(torch.nn.Bilinear(width, 3, 2), (torch.randn(4, width), torch.randn(4, 3)), exporter="auto")
    assert fast.report.exporter == exporter
