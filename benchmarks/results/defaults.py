"""The tables about the library's own defaults."""

from benchmarks.results.cells import number, percent, table
from benchmarks.results.lab import Lab, Record, Run
from benchmarks.results.soak import soak
from benchmarks.speed.worker import new_process

LAST_ROW_ONLY = {"stream.evaluations": 1}
VALIDATION = {"stream.validation": 0.2}
_PERMUTED = {"stream.scenario": "permuted", "stream.num_tasks": 10, "stream.samples_per_task": 1000}
_TEN_TASKS = {"stream.num_tasks": 10}
_SMALL = _TEN_TASKS | {"backbone.name": "dinov2_small"}
#: Each benchmark's file, settings and number of seeds.
BENCHMARKS = {
    "Split MNIST": ("mnist.npz", {}, 3),
    "Split CIFAR-10": ("cifar10.npz", {}, 3),
    "Split CIFAR-100": ("cifar100.npz", _TEN_TASKS, 3),
    "Permuted MNIST": ("mnist.npz", _PERMUTED, 3),
    "CIFAR-10 features": ("cifar10_resnet18.npz", {}, 3),
    "CIFAR-100 features": ("cifar100_dinov2s.npz", _TEN_TASKS, 3),
    "Grocery Store": ("grocery/dataset/grocery.csv", {"stream.num_tasks": 4}, 3),
    "CIFAR-100, DINOv2-small": ("cifar100.npz", _SMALL | {"backbone.image_size": 112}, 1),
    "CIFAR-100, DINOv2-base": ("cifar100.npz", _TEN_TASKS | {"backbone.name": "dinov2_base"}, 1),
    "TinyImageNet, DINOv2-small": ("tiny-imagenet-200", _SMALL, 1),
    "TinyImageNet, DINOv2-small, smaller": ("tiny-imagenet-200", _SMALL | {"backbone.image_size": 112}, 1),
}
#: Those whose network is adapted, and the side that it then sees.
PRETRAINED = dict(zip(list(BENCHMARKS)[-5:], (224, 112, 140, 140, 112), strict=True))
FEATURE_BENCHMARKS = ("CIFAR-10 features", "CIFAR-100 features")
METHODS = {
    "gkde": "GKDE",
    "oddl": "ODDL",
    "ranpac": "RanPAC",
    "slda": "SLDA",
    "ncm": "NCM",
    "replay": "Replay",
}
METHODS |= {"finetune": "Fine-tune", "joint": "Joint MLP"}

_RATES = "learning_rate", (1e-4, 3e-4, 1e-3)
#: What each baseline may tune for each benchmark. GKDE and ODDL tune nothing.
_GRIDS = {"finetune": _RATES, "replay": _RATES, "joint": _RATES}
_GRIDS |= {"slda": ("ridge", (1e-3, 0.01, 0.1, 1.0)), "ranpac": ("ridge", (0.01, 0.1, 0.3, 1.0))}
_TUNING_SAMPLES = 15_000
_IMBALANCED = {"stream.scenario": "imbalanced"}
#: Every setting that the search would otherwise choose.
NO_SEARCH = {"pool.shrinkage": 0.3, "pool.sharpness": 1.0, "pool.ridge": 0.3}
NO_SEARCH |= {"pool.balance": 0.25, "pool.spheres": 0.0}
_ABLATIONS = {
    "GKDE, default": ("gkde", "default", {}),
    "plain KDE weights": ("gkde", "default", {"pool.ridge": 1e4}),
    "diagonal bandwidth": ("gkde", "default", {"pool.shrinkage": 1.0}),
    "fixed bandwidth": ("gkde", "default", {"pool.shrinkage": 0.3, "pool.sharpness": 1.0}),
    "no search": ("gkde", "default", NO_SEARCH),
    "one anchor a class": ("gkde", "default", {"pool.anchors_per_class": 1}),
    "imbalanced stream": ("gkde", "default", _IMBALANCED),
    "imbalanced stream, no balance": ("gkde", "default", _IMBALANCED | {"pool.balance": 0.0}),
    "per-task heads (paper)": ("gkde", "paper", {}),
    "per-task heads, posterior loss": ("gkde", "paper", {"loss": "posterior"}),
    "per-task heads, anchor noise": ("gkde", "paper", {"anchor_noise": 1.0}),
    "ODDL, default": ("oddl", "default", {}),
    "one component": ("oddl", "default", {"max_components": 1}),
    "random selection": ("oddl", "default", {"selection": "random"}),
    "diverse selection": ("oddl", "default", {"selection": "diverse"}),
    "balanced selection": ("oddl", "default", {"selection": "balanced"}),
    "neural components (paper)": ("oddl", "paper", {}),
}


def benchmark_run(benchmark: str, method: str, seed: int = 0, preset: str = "default") -> Run:
    dataset, settings, _ = BENCHMARKS[benchmark]
    # The baselines get GKDE's features: they cannot adapt a network, and two layers are slow to extract.
    slow = benchmark in PRETRAINED or benchmark.startswith("Split CIFAR")
    borrows = slow and method not in ("gkde", "oddl")
    return Run(
        method, dataset, preset, features=benchmark_run(benchmark, "gkde", seed) if borrows else None
    ).but(settings, LAST_ROW_ONLY, {"seed": seed, "stream.order_seed": seed})


def tuning_runs(benchmark: str, method: str) -> dict[float, Run]:
    (name, values), settings = _GRIDS[method], BENCHMARKS[benchmark][1]
    split: dict[str, float] = {"stream.validation": 0.02} if settings is _PERMUTED else dict(VALIDATION)
    if settings is not _PERMUTED and method != "slda":  # SLDA is cheap enough to tune at full size.
        split["stream.samples_per_task"] = _TUNING_SAMPLES // settings.get("stream.num_tasks", 5)
    return {value: benchmark_run(benchmark, method).but(split, {name: value}) for value in values}


def default_records(lab: Lab, benchmark: str, method: str) -> list[Record]:
    """A baseline gets its grid's best value on validation data."""
    best = {}
    if method in _GRIDS:
        trials = {value: lab.train(run) for value, run in tuning_runs(benchmark, method).items()}
        if not all(trials.values()):
            return []
        best[_GRIDS[method][0]] = max(trials, key=lambda value: trials[value]["accuracy"])
    runs = (benchmark_run(benchmark, method, seed).but(best) for seed in range(BENCHMARKS[benchmark][2]))
    return [record for run in runs if (record := lab.train(run))]


def default_cell(lab: Lab, benchmark: str, method: str) -> str:
    """It says if some of the row's seeds are missing."""
    records, seeds = default_records(lab, benchmark, method), BENCHMARKS[benchmark][2]
    return percent(records) + f" ({len(records)} of {seeds} seeds)" * (0 < len(records) < seeds)


def defaults(lab: Lab) -> str:
    rows = []
    for benchmark in (name for name in BENCHMARKS if name not in PRETRAINED):
        cells = [default_cell(lab, benchmark, method) for method in METHODS]
        rows.append([benchmark, BENCHMARKS[benchmark][2], *cells])
    return table(["Benchmark", "Seeds", *METHODS.values()], rows)


def ablations(lab: Lab) -> str:
    def cell(benchmark: str, method: str, preset: str, settings: dict) -> str:
        records = [lab.train(benchmark_run(benchmark, method, preset=preset).but(settings, VALIDATION))]
        return percent(records) + (
            f" ({number(records, 'num_components', '.0f')})" if method == "oddl" else ""
        )

    rows = [[name, *(cell(b, *recipe) for b in FEATURE_BENCHMARKS)] for name, recipe in _ABLATIONS.items()]
    return table(["Variant", *FEATURE_BENCHMARKS], rows)


def long_stream(lab: Lab) -> str:
    def work() -> Record:
        with new_process() as process:  # Peak memory is a process's own.
            return process.submit(soak, 1_000_000, 100).result()

    records = [lab.measure("a million samples with 100 changes", "oddl", None, work)]
    columns = {
        "components": "Components",
        "state": "Largest state (MB)",
        "first_peak": "Peak memory at first (MB)",
    }
    columns |= {"last_peak": "At the end", "error": "Scatter error", "drift": "Class mean error"}
    return table(columns.values(), [[number(records, key, ".3g") for key in columns]])
