"""Runs a command in a fork of a process that has the library imported, which saves seconds each time."""

import importlib.metadata
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["continual_jax.experiment", "gkde_jax.method", "oddl_jax.learner"])


def _enter(arguments, cwd, streams):
    os.chdir(cwd)
    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = arguments
    importlib.metadata.distribution("continual-jax").entry_points[arguments[0]].load()()


def command(*arguments, cwd=None):
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder, "stdout"), Path(folder, "stderr")
        process = _SERVER.Process(target=_enter, args=(arguments, cwd or Path.cwd(), streams))
        process.start()
        process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(s.read_text() for s in streams))
