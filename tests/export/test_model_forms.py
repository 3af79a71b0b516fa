import json
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import torch2engine as t2e
from tests.helpers import QUICK, assert_same, graph, module, randomize, run_onnx, small_cnn
from torch2engine._cli.main import main
from torch2engine._pipeline.stages import Stages
from torch2engine._verify.watching import IndexGuard

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore:.*torch.jit.*not supported")
slow = pytest.mark.slow


def images(*sizes):
    return [torch.randn(size, 3, 8, 8) for size in sizes]


def exported(model, example):
    return torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("batch", max=64)},))


def check(given, reference, samples, *unseen, **options):
    fast = t2e.convert(given, samples=samples, fallback="error", precision="fp32", **{**QUICK, **options})
    for call in unseen:
        call = call if isinstance(call, tuple) else (call,)
        with torch.no_grad():
            assert_same(reference(*call), fast(*call))
    return fast


def saved(form, model, folder):
    if form == "pt2":
        torch.export.save(exported(model, *images(2)), folder / "model.pt2")
    else:
        torch.jit.script(model).save(folder / "model.pt")
    return folder / f"model.{form}"


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, _: torch.jit.trace(model, images(2)[0]),
        lambda model, _: torch.jit.freeze(torch.jit.script(model)),
        lambda model, folder: saved("pt", model, folder),
        lambda model, folder: saved("pt2", model, folder),
        pytest.param(lambda model, _: exported(model, *images(2)).module(), marks=slow),
    ],
    ids=["traced", "frozen", "torchscript file", "pt2 file", "program's module"],
)
def test_captured_models(capture, tmp_path):
    model = small_cnn()
    check(capture(model, tmp_path), model, images(2, 6), *images(4))


@slow
def test_a_program_needs_no_example():
    model, (x,) = small_cnn(), images(2)
    assert_same(model(x), t2e.convert(exported(model, x), **QUICK)(x))


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = nn.Linear(4, 4), nn.Dropout(0.5)

    def forward(self, batch: dict[str, torch.Tensor], gain: float = 2.0):
        x = batch["x"]
        for _ in range(x.size(0)):
            x = self.drop(self.layer(x)).tanh()
        return {"y": x * gain, "total": x.sum()}


def test_a_script_keeps_its_loop_its_structure_and_its_mode():
    script, calls = torch.jit.script(Stepper()), [({"x": torch.randn(size, 4)},) for size in (2, 6, 4)]
    plain = Stepper().eval()
    plain.load_state_dict(script.state_dict())
    check(script, plain, calls[:2], calls[2])
    assert script.training and script.drop.training


@slow
def test_a_script_is_refitted_from_another():
    first, second, (x,) = small_cnn(), small_cnn(), images(2)
    fast = t2e.convert(torch.jit.script(first), x, refittable=True)
    fast.refit(torch.jit.script(second))
    assert_same(second(x), fast(x))


def test_a_script_takes_only_its_own_exporter():
    with pytest.raises(t2e.InputError, match="Only exporter='torchscript'"):
        t2e.convert(torch.jit.script(small_cnn()), *images(2), exporter="dynamo", **QUICK)


def test_files_that_hold_no_model_name_the_cause(tmp_path):
    path, other = saved("pt", small_cnn(), tmp_path), tmp_path / "other.pt"
    data = path.read_bytes()

    def refused(file, cause):
        with pytest.raises(t2e.LoadError, match=cause):
            t2e.convert(file, *images(2), **QUICK)

    other.write_bytes(data[: len(data) // 2])
    refused(other, "cut short")
    place = data.index(zipfile.ZipFile(path).read("model/data/0")[:32])
    other.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
    refused(other, "checksum")
    torch.save(small_cnn().state_dict(), other)
    refused(other, "PyTorch checkpoint")
    refused(path.rename(tmp_path / "model.onnx"), "it is a TorchScript module")


@pytest.mark.parametrize("form", ["pt", pytest.param("pt2", marks=slow)])
def test_command_line(form, tmp_path, capsys):
    model, (x,) = small_cnn(), images(3)
    path = saved(form, model, tmp_path)
    shapes = ["--minShapes=input:2x3x8x8", "--maxShapes=input:4x3x8x8"]
    assert main(["build", str(path), *shapes, "--json"]) == 0, capsys.readouterr().out
    assert_same(model(x), t2e.load(json.loads(capsys.readouterr().out)["written"][0])(x))


@slow
@pytest.mark.parametrize("form", ["pt", "pt2"])
def test_command_line_with_samples_and_check(form, tmp_path):
    model, (x,) = small_cnn(), images(3)
    path = saved(form, model, tmp_path)
    np.savez(tmp_path / "call.npz", input=x.numpy())
    assert main(["build", str(path), f"--samples={tmp_path / 'call.npz'}"]) == 0
    assert_same(model(x), t2e.load(tmp_path / "model.t2e")(x))
    assert main(["check", str(path), "--shapes=input:3x3x8x8"]) == 0


def test_command_line_asks_for_the_shapes_of_a_script(tmp_path, capsys):
    assert main(["build", str(saved("pt", small_cnn(), tmp_path))]) == 2
    assert "['input']. Give --shapes" in capsys.readouterr().err


@pytest.mark.parametrize("compiled", [torch.jit.script, lambda layer: torch.jit.trace(layer, torch.ones(2, 8))])
def test_a_torchscript_module_inside_a_python_one(compiled):
    def forward(self, x):
        return self.inner(self.first(x)) if x.shape[0] < 9 else x

    model = module(forward, first=nn.Linear(8, 8), inner=compiled(nn.Linear(8, 4).eval()))
    fast, x = check(model, model, [torch.randn(2, 8), torch.randn(6, 8)], refittable=True), torch.randn(4, 8)
    with torch.no_grad():
        fast.refit(randomize(model))
        assert_same(expected := model(x), fast(x))
        with pytest.warns(t2e.ConversionWarning, match="'inner' is TorchScript"):
            assert_same(expected, t2e.convert(model, **QUICK)(x))


@slow
@pytest.mark.parametrize("is_exported", [False, True])
def test_cond_holds_the_branch_that_no_sample_takes(is_exported):
    def forward(self, x):
        return torch.cond(x.mean() > 0, lambda x: self.one(x), lambda x: self.other(x).relu(), (x,))

    model = module(forward, one=nn.Linear(8, 4), other=nn.Linear(8, 4))
    samples = [torch.randn(size, 8) + 2 for size in (2, 6)]
    check(exported(model, samples[0]) if is_exported else model, model, samples, torch.randn(4, 8) - 2)


@slow
def test_both_branches_are_computed_if_an_engine_with_an_if_cannot_run(monkeypatch):
    def forward(self, x):
        return torch.cond(x.mean() > 0, lambda x: self.one(x), lambda x: self.other(x).relu(), (x,))

    def cannot_run(tensors):
        raise t2e.BuildError("TensorRT failed to run the engine.")

    def executor(self, part, real=Stages._executor):
        return cannot_run if "If" in part.graph.operators else real(self, part)

    monkeypatch.setattr(Stages, "_executor", executor)
    model = module(forward, one=nn.Linear(8, 4), other=nn.Linear(8, 4))
    samples = [torch.randn(4, 8) + 2]
    fast = check(model, model, samples, torch.randn(4, 8) - 2, torch.randn(4, 8) + 2, backend="auto", simplify=True)
    assert (len(fast.engines), "both_branches" in fast.report.rewrites) == (1, True)


def test_a_matmul_of_varying_size_does_not_stay_in_a_branch():
    def forward(self, x):
        return torch.cond(x.mean() > 0, lambda x: self.one(x), lambda x: self.other(x).relu(), (x,))

    model = module(forward, one=nn.Linear(8, 4), other=nn.Linear(8, 4))
    samples = [torch.randn(size, 8) + 2 for size in (2, 6)]
    fast = check(model, model, samples, torch.randn(4, 8) + 2, torch.randn(5, 8) - 2)
    assert "If" not in fast._program.parts[0].graph.operators


def test_two_branches_of_a_file_may_use_the_same_names():
    model = graph("""
        g (float[n,2] x, bool flag) => (float[n,2] y) <float[2,2] w = {1, 2, 3, 4}> {
            y = If(flag) <then_branch = t () => (float[n,2] a) { p = MatMul(x, w)  a = Neg(p) },
                          else_branch = e () => (float[n,2] a) { p = Abs(x)  a = MatMul(p, w) }>
        }""")
    feeds = [{"x": torch.randn(n, 2).numpy(), "flag": torch.tensor(n > 2).numpy()} for n in (2, 5)]
    fast = t2e.convert(model, samples=feeds, **QUICK)
    assert "branches_of_varying_size" in fast.report.rewrites
    for feed in feeds:
        assert_same(run_onnx(model, feed), fast(**feed))


@slow
def test_a_cond_inside_a_cond():
    def forward(self, x):
        def inner(x):
            return torch.cond(x.mean() > 3, lambda x: self.layer(x), lambda x: x.sin(), (x,))

        return torch.cond(x.mean() > 0, inner, lambda x: x.cos(), (x,))

    model, unseen = module(forward, layer=nn.Linear(8, 8)), [torch.randn(4, 8) + shift for shift in (-2, 2, 9)]
    check(model, model, [torch.randn(size, 8) + 2 for size in (2, 6)], *unseen, backend="auto")


@slow
def test_while_loop():
    def forward(self, x, rounds):
        return torch.while_loop(lambda n, x: n > 0, lambda n, x: (n - 1, x + self.layer(x).tanh()), (rounds, x))[1]

    model = module(forward, layer=nn.Linear(8, 8))
    calls = [(torch.randn(size, 8), torch.tensor(rounds)) for size, rounds in ((2, 3), (6, 8), (4, 5))]
    check(model, model, calls[:2], calls[2])


@slow
@pytest.mark.parametrize("activation", [nn.SiLU, nn.Tanh, nn.GELU, nn.Softplus])
def test_gradients_in_forward(activation):
    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            energy = self.pair((x[:, None] - x).square().sum(-1, keepdim=True).add(0.1).sqrt()).sum()
            return energy.detach(), -torch.autograd.grad(energy, x)[0]

    model = module(forward, pair=nn.Sequential(nn.Linear(1, 8), activation(), nn.Linear(8, 1)))
    check(model, model, [torch.randn(4, 3), torch.randn(9, 3)], torch.randn(6, 3), exporter="dynamo")


@slow
def test_backward_through_convolutions_at_any_size():
    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            self.layers(x).square().sum().backward()
            return x.grad

    layers = (
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.GELU(),
        nn.Conv2d(4, 4, 2, 3, dilation=2, groups=2),
        nn.ConvTranspose2d(4, 2, 3, 2),
    )
    model = module(forward, layers=nn.Sequential(*layers).requires_grad_(False))
    calls = [torch.randn(2, 3, 12, width) for width in (14, 30, *range(15, 22))]
    check(model, model, calls[:2], *calls[2:], exporter="dynamo")


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)


fire = Spike.apply


class Neurons(nn.Module):
    def forward(self, currents):
        voltage, counts = torch.zeros_like(currents[0]), torch.zeros_like(currents[0])
        for step in range(currents.size(0)):
            voltage = 0.8 * voltage + currents[step]
            counts += Spike.apply(voltage - 0.5) + fire(voltage)
            voltage[voltage > 0.5] -= 0.5
        return counts, voltage


def test_autograd_functions_and_a_masked_update_in_a_loop():
    fast = check(Neurons(), Neurons(), [torch.randn(3, 8), torch.randn(9, 8)], torch.randn(6, 8))
    assert "masked_update" in fast.report.rewrites
    assert isinstance(Spike, type) and fire.__self__ is Spike


def test_autograd_function_with_its_own_onnx_form():
    class Opaque(torch.autograd.Function):
        @staticmethod
        def symbolic(graph, x):
            return graph.op("Softplus", x)

        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(np.logaddexp(x.cpu().numpy(), 0)).to(x)

    model = module(lambda self, x: Opaque.apply(x * 2))
    check(model, model, [torch.randn(2, 8), torch.randn(5, 8)], torch.randn(3, 8))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_buffer(layout):
    matrix = (torch.rand(6, 6) * (torch.rand(6, 6) < 0.4)).to_sparse(layout=layout)
    model = module(lambda self, x: torch.sparse.mm(self.matrix, x) + self.matrix @ x, matrix=matrix)
    check(model, model, [torch.randn(6, 3), torch.randn(6, 5)], torch.randn(6, 4))
    assert model.matrix is matrix and "matrix" in model.state_dict()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_reference_refuses_sparse_indices_outside_the_matrix():
    """On a GPU, PyTorch would read beyond the other factor and give a result."""
    with IndexGuard():
        assert torch.sparse_coo_tensor(torch.tensor([[0], [2]]), torch.ones(1), (2, 3)).shape == (2, 3)
        with pytest.raises(IndexError, match="size 2"):
            torch.sparse_coo_tensor(torch.tensor([[2], [0]]), torch.ones(1), (2, 3))


def test_bit_operations_in_place():
    def forward(self, x):
        done, bits = x[:, 0] > 0, (x * 9).long()
        done |= x[:, 1] > 0
        bits[:, 1:] &= 5
        return done, bits.bitwise_xor_(3)

    check(module(forward), module(forward), [torch.randn(2, 3)], torch.randn(2, 3), exporter="torchscript")


def test_sparse_matrix_from_the_inputs():
    def spread(self, edges, weights, x):
        return torch.sparse.mm(torch.sparse_coo_tensor(edges, weights, (x.size(0), x.size(0))).coalesce(), x)

    calls = [(torch.randint(n, (2, 3 * n)), torch.rand(3 * n), torch.randn(n, 4)) for n in (3, 7, 5)]
    check(module(spread), module(spread), calls[:2], calls[2])
