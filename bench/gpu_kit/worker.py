"""Runs jobs in another process, since a faulty kernel ruins its CUDA context, or never returns."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import traceback


class Worker:
    """One process serves job after job, and is replaced after any that fails."""

    def __init__(self):
        self._process = self._connection = None

    def run(self, function, arguments, seconds):
        """The row that `function`, named as "module.function", returns; or one with a "failure"."""
        if self._process is None:
            self._start()
        try:
            self._connection.send((function, arguments))
            if self._connection.poll(seconds):
                row = self._connection.recv()
            else:
                row = {"failure": f"no result in {seconds:.0f} s", "timed_out": True}
        except (EOFError, ConnectionError):
            row = {"failure": "the process died"}
        if "failure" in row:
            self.close()
        return row

    def close(self):
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()  # It may not have made its group yet.
            self._process.join(10)
            self._process = None

    def _start(self):
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()


def _serve(connection):
    os.setpgid(0, 0)  # So that torch.compile's helpers end with this process.
    with contextlib.suppress(EOFError):
        while True:
            connection.send(_attempt(*connection.recv()))


def _attempt(function, arguments):
    module, name = function.split(".")
    try:
        return getattr(importlib.import_module(module), name)(*arguments)
    except Exception as error:
        summary = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        return {"failure": summary, "traceback": traceback.format_exc()}
