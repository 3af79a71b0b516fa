"""Finding the GPU, with and without cuda-bindings."""

import pytest
import torch

from torch2engine._core.gpu import cuda

from ..helpers import python

COUNT = "from torch2engine._core.gpu import cuda; print(cuda.device_count(), cuda.driver_version())"
WITHOUT_THE_PACKAGE = "import sys; sys.modules['cuda.bindings'] = None; "


@pytest.mark.no_gpu
@pytest.mark.parametrize("prefix", ["", WITHOUT_THE_PACKAGE])
def test_without_a_driver_there_is_silently_no_gpu(prefix):
    result = python("-c", prefix + COUNT)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0 None\n", "")


@pytest.mark.gpu
def test_a_gpu_without_the_package_is_an_error():
    result = python("-c", WITHOUT_THE_PACKAGE + COUNT)
    assert "EnvironmentProblem" in result.stderr and "pip install cuda-bindings" in result.stderr


@pytest.mark.gpu
def test_the_driver_agrees_with_torch_and_replays_a_graph():
    major, minor = torch.cuda.get_device_capability(0)
    assert cuda.device_count() == torch.cuda.device_count()
    assert cuda.describe(0) == f"{torch.cuda.get_device_name(0)} (compute capability {major}.{minor})"
    data, on_host, device = torch.zeros(8, dtype=torch.uint8, device="cuda:0"), torch.zeros(8), cuda.Device(0)

    def enqueue(stream):
        cuda.fill(data.data_ptr(), 4, 7, stream)
        return cuda.is_capturing(stream)

    with device:
        assert device.owns(data.data_ptr()) and not device.owns(on_host.data_ptr())
        side = cuda.Stream()
        graph = side.capture(enqueue)
        assert graph.is_self_contained and not cuda.is_capturing(side.handle) and not data.any()
        side.order(0, side.handle)
        graph.launch(side.handle)
        cuda.synchronize(side.handle)
        graph.close()
        side.close()
    assert data.tolist() == [7] * 4 + [0] * 4
