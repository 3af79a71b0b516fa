import pytest
import torch
from torch import nn
from torch.ao import quantization

import torch2engine as t2e
from tests.helpers import QUICK, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch", "ignore:.*quantize")
STEP = 2e-2  # A value on the edge of a quantization step may round either way.


def check(model, *shape):
    calls = [torch.randn(size, *shape) for size in (2, 6, 4)]
    fast = t2e.convert(model, samples=calls[:2], fallback="error", precision="fp32", tolerance=STEP, **QUICK)
    with torch.no_grad():
        assert_same(model(calls[2] * 3), fast(calls[2] * 3), STEP)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = quantization.QuantStub(), quantization.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.inner, self.head = nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.Linear(16, 10)
        self.sum, self.join = (torch.ao.nn.quantized.FloatFunctional() for _ in range(2))

    def forward(self, x):
        x = self.stem(self.quant(x))
        x = self.join.cat([x, self.sum.add_relu(x, self.inner(x))], 1)
        return self.dequant(self.head(nn.functional.adaptive_avg_pool2d(x, 1).reshape(x.size(0), -1)))


def trained(version=1):
    model = Residual()
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    model = quantization.prepare_qat(model)
    model(torch.randn(16, 3, 8, 8))
    return model.eval()


@pytest.mark.parametrize("version", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_quantization_aware_training(version):
    check(trained(version).apply(quantization.disable_observer), 3, 8, 8)


@pytest.mark.slow
def test_an_observer_that_is_on_is_named():
    with pytest.raises(t2e.ExportError, match="disable_observer"):
        t2e.convert(trained(), torch.randn(2, 3, 8, 8), fallback="error", **QUICK)


@pytest.mark.parametrize("fused", [False, True])
def test_int8_module(fused, monkeypatch):
    """With qnnpack, as the x86 kernels overflow on large inputs where the CPU lacks VNNI."""
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")
    model = Residual().eval()
    model = quantization.fuse_modules(model, ["stem.0", "stem.1", "stem.2"]) if fused else model
    model.qconfig = quantization.get_default_qconfig("qnnpack")
    model = quantization.prepare(model)
    model(torch.randn(16, 3, 8, 8))
    check(quantization.convert(model), 3, 8, 8)


def test_dynamic_quantization():
    model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 4)).eval()
    check(quantization.quantize_dynamic(model), 5, 8)


def test_fake_quantization_to_four_bits():
    class Coarse(nn.Module):
        def forward(self, x):
            return torch.fake_quantize_per_tensor_affine(x, 0.25, 1, -8, 7)

    check(Coarse(), 8)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_dynamically_quantized_recurrent_layers(layer, dtype):
    model = nn.Sequential(layer(8, 8, 2, batch_first=True, bidirectional=True)).eval()
    check(quantization.quantize_dynamic(model, dtype=dtype), 5, 8)


@pytest.mark.slow
def test_a_quantized_lstm_on_a_packed_sequence_is_named():
    class Packed(nn.Sequential):
        def forward(self, x):
            return self[0](nn.utils.rnn.pack_padded_sequence(x, [3, 2]))[1]

    model = quantization.quantize_dynamic(Packed(nn.LSTM(4, 4)))
    with pytest.raises(t2e.ExportError, match="Leave this layer out"):
        t2e.convert(model, torch.randn(3, 2, 4), fallback="error", exporter="torchscript", **QUICK)
