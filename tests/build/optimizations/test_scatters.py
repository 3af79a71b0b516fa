"""Scatters of whole rows give PyTorch's result for spread targets, for one crowded target, and for no updates."""

import pytest
import torch

import torch2engine as t2e

from ...helpers import assert_converts, assert_same, module


def edges(nodes, count, targets=None):
    return torch.randn(nodes, 3), torch.randint(targets or nodes, (count,)), torch.randn(count, 3)


def test_each_reduction_along_either_axis():
    def forward(data, index, updates):
        rows = index.view(-1, 1).expand_as(updates)
        reduced = [data.scatter_reduce(0, rows, updates, kind) for kind in ("sum", "prod", "amax")]
        columns = data.t().scatter_reduce(1, index.view(1, -1).expand(3, -1), updates.t(), "amin")
        return *reduced, columns, data[:, 0].scatter_add(0, index, updates[:, 0])

    fast = assert_converts(forward, edges(5, 12), edges(9, 40), edges(7, 30, targets=1), edges(9, 0))
    assert fast.report.rewrites["scatter_of_rows"] == 5


@pytest.mark.gpu
def test_graph_attention():
    layer = pytest.importorskip("torch_geometric.nn").GATConv(8, 4, heads=2)
    model = module(lambda self, x, edge_index: self.layer(x, edge_index), layer=layer)
    *samples, call = [(torch.randn(n, 8), torch.randint(n, (2, e))) for n, e in ((6, 20), (30, 200), (11, 77))]
    fast = t2e.convert(model, samples=samples, precision="fp16", fallback="error")
    assert "scatter_elements_reduction" not in fast.report.rewrites
    assert_same(model(*call), fast(*call), 1e-2)


def test_edges_that_a_filter_has_left_in_a_padded_buffer():
    def forward(data, index, updates):
        kept = index > 1
        rows = index[kept].view(-1, 1).expand(-1, 3)
        return data.scatter_add(0, rows, updates[kept])

    model = module(lambda self, *args: forward(*args))
    fast = t2e.convert(model, edges(9, 400), fallback="error")
    assert {"padded_rows", "scatter_of_rows"} <= set(fast.report.rewrites)
    for call in (edges(9, 400), edges(9, 400, targets=3), edges(9, 400, targets=2)):
        assert_same(model(*call), fast(*call), 1e-5)


@pytest.mark.parametrize("counts", [(4, 9), (400, 20_000), (20_000,)])
def test_a_filter_before_a_scatter_builds_with_its_optimizations_at_any_length(counts):
    def forward(self, data, index, updates):
        kept = updates[:, 0] > 0
        return data.index_add(0, index[kept], updates[kept])

    fast = t2e.convert(module(forward), samples=[edges(50, count) for count in counts], fallback="error")
    assert "padded_rows" in fast.report.rewrites
    assert ("scatter_of_rows" in fast.report.rewrites) == (len(counts) == 1)
