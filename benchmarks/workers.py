"""Runs many named tests in a few long-lived processes, so that a test that crashes or hangs costs only its result."""

import gc
import json
import math
import multiprocessing
import os
import queue
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

START_SECONDS = 600


def add_arguments(parser):
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--limit", type=int, default=300, help="seconds for one test")
    parser.add_argument("--stop-after", type=float, default=math.inf, help="seconds after which no test starts")
    parser.add_argument("--verbose", action="store_true", help="show what the processes print")
    parser.add_argument("--json", type=Path, help="keeps the results, adding each to those that the file has")


def kept_results(arguments):
    is_kept = arguments.json and arguments.json.exists()
    return json.loads(arguments.json.read_text(encoding="utf-8")) if is_kept else {}


def _serve(pipe, prepare, arguments):
    """Sends the tests' names, and then a result or a traceback for each name that it gets."""
    if not arguments.verbose:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    names, test = prepare(arguments)
    pipe.send(names)
    while name := pipe.recv():
        gc.freeze()  # Otherwise each collection goes through all the tests' data.
        try:
            pipe.send((test(name), None))
        except Exception:
            pipe.send((None, traceback.format_exc()[-1500:]))


class _Worker:
    """A process that is replaced after a crash, which can leave CUDA unusable. CUDA also rules out a fork."""

    def __init__(self, prepare, arguments):
        self.prepare, self.arguments = prepare, arguments
        self._start()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.prepare, self.arguments), daemon=True)
        self.process.start()
        theirs.close()
        self.names = self._receive(START_SECONDS)

    def _receive(self, seconds):
        if not self.pipe.poll(seconds):
            raise TimeoutError
        return self.pipe.recv()

    def run(self, name):
        if not self.process.is_alive():
            self._start()
        self.pipe.send(name)
        try:
            result, crash = self._receive(self.arguments.limit)
        except (EOFError, TimeoutError) as error:
            result, crash = None, type(error).__name__
        if crash:
            self.process.kill()
            self.process.join()
        return result, crash


def run(prepare, choose, record, results, arguments):
    """Adds to `results`, and gives the names of the tests that it ran.

    In each process, `prepare(arguments)` gives all the names and a function that runs one test. `choose(names)` gives
    those to run, in order. `record(name, result, crash)` gives what to keep, from a result or else from a crash's text.
    """
    deadline, pending, lock, done = time.monotonic() + arguments.stop_after, queue.SimpleQueue(), threading.Lock(), []
    os.environ.setdefault("OMP_NUM_THREADS", "1")

    def work(worker):
        while time.monotonic() < deadline and (name := pending.get()):
            outcome = worker.run(name)
            with lock:
                results[name] = record(name, *outcome)
                done.append(name)
                if arguments.json:  # After each test, and in one step, so that a run that is killed loses nothing.
                    partial = arguments.json.with_suffix(".partial")
                    partial.write_text(json.dumps(results), encoding="utf-8")
                    partial.replace(arguments.json)

    with ThreadPoolExecutor(arguments.jobs) as pool:
        workers = list(pool.map(lambda _: _Worker(prepare, arguments), range(arguments.jobs)))
        for name in (*choose(workers[0].names), *[None] * arguments.jobs):
            pending.put(name)
        list(pool.map(work, workers))
    return done
