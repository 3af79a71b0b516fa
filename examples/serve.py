"""Serves a saved model over HTTP with Ray Serve, with replicas and request batching.

    python examples/serve.py model.t2e [--replicas 2] [--port 8000]
    curl localhost:8000 -d '{"x": [0.1, 0.2, 0.3, 0.4]}'

A request is a JSON object with each of the model's inputs, without the batch axis. The model must take only tensors,
with a dynamic batch from 1 up, and must compute each row by itself. Requests of one shape are joined into a batch.
"""

import argparse
import collections
import contextlib
import os
import time

import numpy as np
import ray
from ray import serve
from starlette.responses import JSONResponse

import torch2engine as t2e

LARGEST_REQUEST = 64 << 20


def row_of(result, index):
    if isinstance(result, dict):
        return {key: row_of(value, index) for key, value in result.items()}
    if isinstance(result, (tuple, list)):
        return [row_of(value, index) for value in result]
    return result[index].tolist() if isinstance(result, np.ndarray) else result


def as_array(numbers, dtype):
    """Refuses numbers that the type cannot hold. A plain cast would wrap them around, or make them infinite."""
    given = np.array(numbers)
    is_integer = given.dtype.kind in "iu" and np.dtype(dtype).kind in "iu"
    with np.errstate(over="ignore"):
        array = given.astype(dtype, casting="unsafe" if is_integer else "same_kind")
    if not (array.tolist() == given.tolist() if is_integer else (np.isfinite(array) == np.isfinite(given)).all()):
        raise ValueError(f"a number does not fit in {dtype}")
    return array


@serve.deployment(max_ongoing_requests=256)
class Model:
    def __init__(self, path, largest_batch):
        self.model = t2e.load_numpy(path)
        self.answer.set_max_batch_size(largest_batch)

    def run(self, rows):
        """An answer for each row. If the batch is refused, each row is tried alone, so that only the bad one fails."""
        try:
            result = self.model(**{name: np.stack([row[name] for row in rows]) for name in rows[0]})
            headers = {"x-replica": str(os.getpid()), "x-batch": str(len(rows))}
            return [JSONResponse(row_of(result, index), headers=headers) for index in range(len(rows))]
        except ValueError as error:  # torch2engine's InputError is one, and so is a result that JSON cannot hold.
            if len(rows) == 1:
                return [JSONResponse({"error": str(error)}, 400)]
        return [self.run([row])[0] for row in rows]

    @serve.batch(batch_wait_timeout_s=0.01)
    async def answer(self, rows):
        groups, answers = collections.defaultdict(list), {}
        for index, row in enumerate(rows):
            groups[tuple(array.shape for array in row.values())].append(index)
        for indices in groups.values():
            answers.update(zip(indices, self.run([rows[index] for index in indices]), strict=True))
        return [answers[index] for index in range(len(rows))]

    async def __call__(self, request):
        if int(request.headers.get("content-length", LARGEST_REQUEST + 1)) > LARGEST_REQUEST:
            return JSONResponse({"error": f"Give a Content-Length of at most {LARGEST_REQUEST:,} bytes."}, 413)
        try:
            given = await request.json()
            row = {s.name: as_array(given[s.name], s.dtype) for s in self.model.inputs}
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            wanted = "; ".join(map(str, self.model.inputs))
            return JSONResponse({"error": f"Send JSON with one row of each of {wanted}. {error!r:.200}"}, 400)
        return await self.answer(row)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    try:
        model = t2e.load_numpy(arguments.model)  # If it must be rebuilt, the replicas then find it in the cache.
    except t2e.Error as error:
        parser.error(str(error))
    if model.has_state:
        parser.error("the model keeps state, which the requests of different clients would share")
    axis, *others = {spec.shape[0] if spec.shape else None for spec in model.inputs}
    if others or not isinstance(axis, str) or arguments.replicas < 1:
        parser.error("it takes at least one replica, and a model whose inputs all lead with one dynamic batch axis")
    largest = max(profile[axis][2] for profile in model.report.profiles)
    resources = {"num_cpus": 0, "num_gpus": 1 / arguments.replicas if model.backend == "tensorrt" else 0}
    del model

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1")
    serve.start(http_options={"host": arguments.host, "port": arguments.port})
    deployment = Model.options(num_replicas=arguments.replicas, ray_actor_options=resources)
    serve.run(deployment.bind(os.path.abspath(arguments.model), largest))
    print(f"Serving on http://{arguments.host}:{arguments.port}", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            time.sleep(1)
    serve.shutdown()


if __name__ == "__main__":
    main()
