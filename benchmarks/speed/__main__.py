"""Times the library and its peers side by side, and prints the ratios. It needs the peers extra.

python -m benchmarks.speed --mnist=data/mnist.npz --output=docs/speed.md
"""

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
flags.DEFINE_bool("brief", False, "Makes just five comparisons, and times nothing else.")

_PEAK_SIDE = 2048
#: Samples, classes and features: a base, and ten times each.
SIZES = (10_000, 20, 100), (100_000, 20, 100), (10_000, 200, 100), (10_000, 20, 1000)


def _alone(name: str, *arguments: Any) -> Any:
    with new_process() as process:
        return process.submit(call, Side("interfaces", name, arguments, {})).result()


def compare(case: Case) -> list[dict[str, Any]]:
    """Each of our entries beside the fastest peer."""
    peers, rows = case.peer_sides(), []
    timings = race([*case.our_sides(), *peers.values()])
    name, peer = min(zip(peers, timings[len(case.entries) :], strict=True), key=lambda pair: pair[1].steady)
    for entry, ours in zip(case.entries, timings, strict=False):
        if case.result == "same":
            np.testing.assert_allclose(
                ours.result, peer.result, 0, 1e-3 * np.abs(peer.result).max(), err_msg=entry.title
            )
        ratio = peer.steady / ours.steady
        print(
            f"{entry.title:66}{duration(ours.steady):>9}, {name:16}{duration(peer.steady):>9}{ratio:8.2f}×",
            flush=True,
        )
        rows.append(
            {"case": case, "entry": entry, "ours": ours, "peer": peer, "peer_name": name, "ratio": ratio}
        )
    return rows


def _own_figures() -> dict[str, Any]:
    methods = "gkde", "oddl"
    return {
        "estimators": [_alone("cold_start", method) | _alone("estimator", method) for method in methods],
        "plumbing": _alone("plumbing"),
        "growth": {
            (method, preset, tasks): _alone("growth", method, preset, tasks)
            for method in methods
            for preset in ("default", "paper")
            for tasks in (10, 100)
        },
        "scaling": {method: [_alone("scaling", method, *size) for size in SIZES] for method in methods},
    }


def main(_: list[str]) -> None:
    started, machine = time.monotonic(), _alone("machine")
    with tempfile.TemporaryDirectory() as folder:
        mnist = FLAGS.mnist or f"{folder}/stand_in.npz"
        if not FLAGS.mnist:
            inputs.write_mnist_stand_in(mnist)
        rows = [
            row
            for case in cases(mnist, machine["backend"] != "cpu")
            if (case.brief or not FLAGS.brief)
            and any(re.search(FLAGS.only or "", e.title) for e in case.entries)
            for row in compare(case)
        ]
    if FLAGS.only:
        return
    peak = 2 * _PEAK_SIDE**3 / race([Side("ours", "matrix_product", (_PEAK_SIDE,), {})])[0].steady
    figures = {} if FLAGS.brief else _own_figures()
    minutes = (time.monotonic() - started) / 60
    render(
        "speed",
        "page",
        Path(FLAGS.output),
        rows=rows,
        peak=peak,
        mnist=FLAGS.mnist,
        minutes=minutes,
        brief=FLAGS.brief,
        sizes=SIZES,
        **machine,
        **figures,
    )


app.run(main)
