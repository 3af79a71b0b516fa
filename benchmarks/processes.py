"""Worker processes that start with the heavy libraries already imported, where the system can fork."""

import multiprocessing
import os
import time
import traceback
import warnings

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # Asking for a GPU must not start CUDA before the fork.
PROCESSES = multiprocessing.get_context(
    "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
)
PROCESSES.set_forkserver_preload(
    ["torch2engine._api.convert", "timm", "torchvision", "transformers.modeling_utils", "torch.onnx.utils"]
)


def _work(pipe, job, arguments):
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        measure = job(*arguments)
        pipe.send({"ready": True})
        pipe.recv()
        pipe.send(measure())
    except Exception as error:
        pipe.send({"failed": f"{type(error).__name__}: {error}"[:600], "traceback": traceback.format_exc()})


def _receive(pipe, seconds):
    try:
        return pipe.recv() if pipe.poll(max(seconds, 0)) else {"failed": "not ready in time"}
    except EOFError:
        return {"failed": "its process crashed"}


def in_turn(jobs, limit, since=None):
    """Each job, a function and its arguments, prepares in a process of its own and returns a function that measures.

    All prepare at once, for at most `limit` seconds from their start, or from the monotonic time `since`. Then they
    measure one at a time. Yields each key and result.
    """
    workers = {}
    for key, (job, *arguments) in jobs.items():
        mine, theirs = PROCESSES.Pipe()
        workers[key] = PROCESSES.Process(target=_work, args=(theirs, job, arguments)), mine
        workers[key][0].start()
        theirs.close()
    deadline = (since or time.monotonic()) + limit
    states = {key: _receive(pipe, deadline - time.monotonic()) for key, (_, pipe) in workers.items()}
    for key in (key for key, state in states.items() if "failed" in state):
        workers[key][0].kill()
    for key, (process, pipe) in workers.items():
        if "ready" in states[key]:
            pipe.send("go")
            states[key] = _receive(pipe, 120)
            process.kill()
        yield key, states[key]
