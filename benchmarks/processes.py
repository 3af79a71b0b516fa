"""Worker processes that start with the heavy libraries already imported, where the system can fork."""

import multiprocessing
import os

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # Asking for a GPU must not start CUDA before the fork.
PROCESSES = multiprocessing.get_context(
    "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
)
PROCESSES.set_forkserver_preload(
    ["torch2engine._convert", "onnxsim", "timm", "torchvision", "transformers.modeling_utils", "torch.onnx.utils"]
)
