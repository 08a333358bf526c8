"""Times the library and its peers side by side, and prints the ratios. It needs the peers extra.

python -m benchmarks.speed --mnist=data/mnist.npz --output=docs/speed.md
"""

import itertools
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from benchmarks.pages import duration, render
from benchmarks.speed import inputs
from benchmarks.speed.cases import Case, cases
from benchmarks.speed.worker import Side, call, new_process, race

FLAGS = flags.FLAGS
flags.DEFINE_string("mnist", None, "MNIST as an .npz. Without it, data of the same shape is made up.")
flags.DEFINE_string("only", None, "Runs just the comparisons whose titles match this pattern.")
flags.DEFINE_string("output", "runs/speed.md", "The page to write, unless --only is given.")
flags.DEFINE_bool("torch_compile", None, "Adds torch.compile as a peer. The default is to do so on a GPU.")

_PEAK_SIDE = 2048


def _alone(name: str, *arguments: Any) -> Any:
    with new_process() as process:
        return process.submit(call, Side("interfaces", name, arguments, {})).result()


def compare(case: Case, compiled: bool) -> list[dict[str, Any]]:
    peers = case.peer_sides(compiled)
    timings, rows = race([*case.our_sides(), *peers.values()]), []
    for (entry, ours), (name, peer) in itertools.product(
        zip(case.entries, timings, strict=False), zip(peers, timings[len(case.entries) :], strict=True)
    ):
        if case.result == "same":
            np.testing.assert_allclose(
                ours.result, peer.result, 0, 1e-3 * np.abs(peer.result).max(), err_msg=entry.title
            )
        ratio = peer.steady / ours.steady
        print(
            f"{entry.title:50}{duration(ours.steady):>9}, {name:15}{duration(peer.steady):>9}{ratio:8.2f}×",
            flush=True,
        )
        rows.append(
            {"case": case, "entry": entry, "ours": ours, "peer": peer, "peer_name": name, "ratio": ratio}
        )
    return rows


def main(_: list[str]) -> None:
    started, machine = time.monotonic(), _alone("machine")
    accelerator = machine["backend"] != "cpu"
    compiled = accelerator if FLAGS.torch_compile is None else FLAGS.torch_compile
    with tempfile.TemporaryDirectory() as folder:
        mnist = FLAGS.mnist or f"{folder}/stand_in.npz"
        if not FLAGS.mnist:
            inputs.write_mnist_stand_in(mnist)
        rows = [
            row
            for case in cases(mnist, accelerator)
            if any(re.search(FLAGS.only or "", entry.title) for entry in case.entries)
            for row in compare(case, compiled)
        ]
    if FLAGS.only:
        return
    peak = 2 * _PEAK_SIDE**3 / race([Side("ours", "matrix_product", (_PEAK_SIDE,), {})])[0].steady
    figures = {
        "estimators": [_alone("estimator", method) for method in ("gkde", "oddl")],
        "plumbing": _alone("plumbing"),
        "growth": {
            (method, preset, tasks): _alone("growth", method, preset, tasks)
            for method in ("gkde", "oddl")
            for preset in ("default", "paper")
            for tasks in (10, 100)
        },
    }
    minutes = (time.monotonic() - started) / 60
    render(
        "speed",
        Path(FLAGS.output),
        rows=rows,
        peak=peak,
        mnist=FLAGS.mnist,
        minutes=minutes,
        **machine,
        **figures,
    )


app.run(main)
