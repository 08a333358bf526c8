"""The ODDL paper's Tables 1 and 2, its sweeps, and Fig. 2."""

import functools
import subprocess
import sys

from benchmarks.results.cells import RUN_COLUMNS, Claim, claims_table, number, percent, run_cells, table
from benchmarks.results.defaults import LAST_ROW_ONLY, benchmark_run, default_records
from benchmarks.results.lab import Lab, Record, Run
from benchmarks.results.selection import selection_study

_MNIST = Run("oddl", "mnist.npz", "paper-mnist")
_VARIANTS = {"ODDL": {}, "ODDL-S": {"selection": "diverse"}}
_SMALL = {"stream.image_side": 16, "stream.tests_per_task": 200, "memory_size": 400, "generated": 128}
#: Each benchmark's run, the published ODDL and ODDL-S accuracies, and how it is reduced, if it is.
_TABLES = {
    "Split MNIST": (_MNIST, 94.85, 95.75, None),
    "Permuted MNIST": (Run("oddl", "mnist.npz", "paper-permuted-mnist"), 82.33, 83.56, None),
    "Split CIFAR-10": (
        Run("oddl", "cifar10", "paper-cifar10"),
        51.48,
        52.69,
        _SMALL | {"stream.samples_per_task": 1200},
    ),
    "Split CIFAR-100": (
        Run("oddl", "cifar100", "paper-cifar100"),
        26.20,
        27.21,
        _SMALL | {"stream.samples_per_task": 300, "stream.tests_per_task": 50},
    ),
    "Split mini-ImageNet": (Run("oddl", "mini-imagenet", "paper-mini-imagenet"), 27.45, 28.68, {}),
}


def _default(lab: Lab, benchmark: str) -> list[Record]:
    if benchmark == "Split mini-ImageNet":
        return lab.seeds(
            Run("oddl", "mini-imagenet").but(LAST_ROW_ONLY, {"stream.num_tasks": 20}), 1, heavy=True
        )
    if benchmark == "Split CIFAR-100":
        return lab.seeds(benchmark_run(benchmark, "oddl").but({"stream.num_tasks": 20}), 1)
    return default_records(lab, benchmark, "oddl")


def oddl_accuracy(lab: Lab) -> str:
    claims, rows = [], []
    for benchmark, (base, *figures, reduction) in _TABLES.items():
        for (variant, settings), published in zip(_VARIANTS.items(), figures, strict=True):
            run, light = base.but(settings), reduction is None
            full = lab.seeds(run.but(LAST_ROW_ONLY), 3 if light else 1, heavy=not light)
            reduced = lab.seeds(run.but(LAST_ROW_ONLY, reduction), 1) if reduction and not full else []
            claims.append(
                Claim(f"{benchmark}, {variant}", published, run, full, [reduced], within_task=False)
            )
            rows.append(
                [benchmark, f"paper {variant}" + ", reduced" * bool(reduced), *run_cells(full or reduced)]
            )
        rows.append([benchmark, "default", *run_cells(_default(lab, benchmark))])
    return claims_table(claims) + "\n\n" + table(["Benchmark", "Run", *RUN_COLUMNS], rows)


def _sweep(lab: Lab, title: str, name: str, values: tuple) -> str:
    def cell(settings: dict, value: float) -> str:
        # The sweeps share the run at the preset's own values.
        change = {} if _MNIST.config.flat()[name] == value else {name: value}
        records = [lab.train(_MNIST.but(LAST_ROW_ONLY, settings, {"stream.validation": 0.15}, change))]
        return f"{percent(records)} ({number(records, 'num_components', '.0f')})"

    rows = [
        [variant, *(cell(settings, value) for value in values)] for variant, settings in _VARIANTS.items()
    ]
    return table([title, *(f"{value:,}" for value in values)], rows)


def oddl_threshold(lab: Lab) -> str:
    return _sweep(lab, "λ", "threshold", (0.1, 0.2, 0.5, 1.5))


def oddl_memory(lab: Lab) -> str:
    return _sweep(lab, "Memory", "memory_size", (500, 2000, 4000))


def oddl_selection(lab: Lab) -> str:
    def row(rule: str) -> list[str]:
        def study(seed: int) -> Record:
            return selection_study(lab.load("mnist.npz"), rule, seed)

        records = [
            lab.measure(f"{rule} selection, seed {s}", "paper oddl", "mnist.npz", functools.partial(study, s))
            for s in range(2)
        ]
        shares = [percent(records, key) for key in ("accuracy", "right_task", "largest_share")]
        return [f"`{rule}`", *shares, number(records, "age", ",.0f"), number(records, "elbo", ".2f")]

    header = [
        "Selection",
        "Accuracy",
        "Right task",
        "Larger class's share of the memory",
        "Mean age",
        "Held-out ELBO",
    ]
    return table(header, map(row, ["random", "diverse", "balanced"]))


def oddl_risks(lab: Lab) -> str:
    columns = {"source_risk": "Source risk", "visited_risk": "Visited risk", "test_risk": "Test risk"}
    columns |= {"test_grouped_risk": "Grouped by class", "test_ideal_bound": "Bound, Eq. 8"}
    columns |= {
        "test_routed_bound": "Bound, Eq. 11",
        "test_discrepancy": "Its discrepancy",
        "test_slack": "Slack",
    }
    tracked = _MNIST.but(LAST_ROW_ONLY, track_risks=True)
    runs = {"ODDL": tracked, "One model, random memory": tracked.but(max_components=1)}
    rows = [
        [title, *(number([lab.train(run)], key, ".3f") for key in columns)] for title, run in runs.items()
    ]
    return table(["Model", *columns.values()], rows)


def avalanche(lab: Lab) -> str:
    def theirs(method: str) -> Record | None:
        def work() -> Record:
            command = [
                sys.executable,
                "-m",
                "benchmarks.speed.avalanche_lib",
                method,
                lab.data / "mnist.npz",
                "0",
            ]
            return {"accuracy": float(subprocess.check_output(command, text=True).split()[-1])}

        return lab.measure(f"Avalanche {method}, seed 0", "avalanche", "mnist.npz", work)

    replay = Run("replay", "mnist.npz").but({"backbone.name": "identity"})
    runs = [("CoPE, Avalanche", 93.94, theirs("cope")), ("Replay, Avalanche", 92.16, theirs("replay"))]
    runs.append(("The same on standardised pixels, as ours are", 92.16, theirs("standardised-replay")))
    runs += [(f"Replay, ours, seed {seed}", 92.16, lab.train(replay.but(seed=seed))) for seed in range(4)]
    rows = [[title, figure, percent([run]), number([run], "seconds", ".0f")] for title, figure, run in runs]
    return table(["Method", "In the ODDL paper", "Per sample", "Seconds"], rows)
