"""The GKDE paper's Table 1, Fig. 5, anchor counts and Eq. 11."""

import numpy as np

from benchmarks.results.cells import RUN_COLUMNS, Claim, claims_table, number, percent, run_cells, table
from benchmarks.results.defaults import BENCHMARKS, FEATURE_BENCHMARKS, LAST_ROW_ONLY, METHODS, VALIDATION
from benchmarks.results.lab import Lab, Record, Run
from benchmarks.results.simulation import simulate
from gkde_jax import GKDEClassifier

#: Each benchmark's data, preset, and published accuracy with ResNet-18 and with ViT.
_TABLE_1 = {
    "CIFAR-10": ("cifar10.npz", "paper-cifar10", 90.6, 99.25),
    "CIFAR-100": ("cifar100.npz", "paper-cifar100", 78.54, 92.88),
    "TinyImageNet": ("tiny-imagenet-200", "paper-tinyimagenet", 82.35, 99.10),
}
_NETWORKS = {"ResNet-18": "resnet18", "ViT": "vit_b16"}
_FROZEN = {"backbone.fine_tune": False}
_32_PX = {"backbone.image_size": 32}
_VIT_TINY = {"backbone.name": "vit_tiny", "backbone.image_size": 64, "epochs": 1}
#: Fine-tuning that a CPU can do, and its control.
_SMALL_RUNS: dict[tuple[str, str], dict[str, dict]] = {
    ("CIFAR-10", "resnet18"): {"32 px": _32_PX, "32 px and frozen": _32_PX | _FROZEN},
    ("CIFAR-100", "resnet18"): {
        "32 px and 3 ep.": _32_PX | {"epochs": 3},
        "32 px and frozen": _32_PX | _FROZEN,
    },
    ("CIFAR-10", "vit_b16"): {"64 px and 1 ep.": _VIT_TINY},
    ("CIFAR-100", "vit_b16"): {"64 px and 1 ep.": _VIT_TINY},
}
#: What else the frozen runs leave out.
_FROZEN_CUTS = {(benchmark, "resnet18"): {"backbone.image_size": 96} for benchmark in _TABLE_1}
_FROZEN_CUTS["TinyImageNet", "vit_b16"] = {"stream.samples_per_task": 24, "stream.tests_per_task": 8}


def _reduced_runs(full: Run, case: tuple[str, str]) -> tuple[dict[str, Run], dict[str, Run]]:
    """The paper's method at a smaller size, and other methods on the same frozen features."""
    cuts = _FROZEN_CUTS.get(case, {})
    small = _SMALL_RUNS.get(case, {}) | {"frozen": cuts | _FROZEN}
    same = cuts | {"backbone.name": case[1], "stream.num_tasks": full.config.stream.num_tasks}
    others = {"default, frozen": Run("gkde", full.dataset).but(same, {"backbone.adapt": False})}
    others |= {f"{METHODS[m]}, frozen": Run(m, full.dataset).but(same) for m in ("ranpac", "slda", "ncm")}
    return {f"paper, reduced to {title}": full.but(settings) for title, settings in small.items()}, others


def gkde_accuracy(lab: Lab) -> str:
    claims, rows = [], []
    for benchmark, (dataset, preset, *figures) in _TABLE_1.items():
        for (network, name), published in zip(_NETWORKS.items(), figures, strict=True):
            full = Run("gkde", dataset, preset).but({"backbone.name": name})
            reduced, others = _reduced_runs(full, (benchmark, name))
            ours = {}
            for title, run in ({"paper": full} | reduced | others).items():
                used = run.config.backbone.name
                ours[title] = lab.seeds(run.but(LAST_ROW_ONLY), 1, heavy=run is full or used == "vit_b16")
                rows += [[benchmark, f"`{used}`", title, *run_cells(ours[title])]] if ours[title] else []
            smaller = [ours[title] for title in reduced]
            claims.append(Claim(f"{benchmark}, {network}", published, full, ours["paper"], smaller))
    return claims_table(claims) + "\n\n" + table(["Benchmark", "Network", "Run", *RUN_COLUMNS], rows)


def gkde_fine_tuning(lab: Lab) -> str:
    def first_task(loss: str) -> Record:
        data = lab.load("cifar100.npz")
        train, test = (np.isin(y, np.unique(data.y_train)[:10]) for y in (data.y_train, data.y_test))
        settings = {"backbone.image_size": 32, "epochs": 3, "loss": loss}
        model = GKDEClassifier("paper-cifar100", config=settings).fit(
            data.x_train[train], data.y_train[train]
        )
        centre = model.model_.state.models[0].anchors.mean((0, 1))
        return {
            "accuracy": model.score(data.x_test[test], data.y_test[test]),
            "cosine": float(centre @ centre),
            "network": True,
        }

    def row(loss: str) -> list[str]:
        records = [
            lab.measure(
                f"CIFAR-100's first task, {loss} loss", "paper gkde", "cifar100.npz", lambda: first_task(loss)
            )
        ]
        return [f"`{loss}`", percent(records), number(records, "cosine", ".3f")]

    return table(["Loss", "Accuracy", "Mean cosine between anchors"], map(row, ["paper", "posterior"]))


def _heads(benchmark: str) -> Run:
    preset = "paper-cifar100" if "100" in benchmark else "paper-cifar10"
    return Run("gkde", BENCHMARKS[benchmark][0], preset).but(LAST_ROW_ONLY, VALIDATION)


def _both(lab: Lab, run: Run) -> str:
    records = [lab.train(run)]
    return f"{percent(records)} / {percent(records, 'within_task_accuracy')}"


def gkde_grid(lab: Lab) -> str:
    bandwidths, run = (0.1, 0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0), _heads("CIFAR-10 features")
    rows = [
        [d, *(_both(lab, run.but(embedding_dim=d, bandwidth=h)) for h in bandwidths)]
        for d in (2, 4, 8, 16, 32, 64, 128)
    ]
    return table(["d", *(f"h = {h:g}" for h in bandwidths)], rows)


def gkde_anchors(lab: Lab) -> str:
    counts = 100, 250, 500, 1000, 1500, 3000
    rows = [[b, *(_both(lab, _heads(b).but(num_anchors=n)) for n in counts)] for b in FEATURE_BENCHMARKS]
    return table(["Data", *(f"n = {n:,}" for n in counts)], rows)


def gkde_theory(lab: Lab) -> str:
    columns = {"predicted_bias": "Bias, Eq. 11", "bias": "Simulated", "bias_error": "Its standard error"}
    columns |= {"predicted_variance": "Variance, Eq. 11", "variance": "Simulated"}
    records = {
        h: lab.measure(f"Eq. 11 at h = {h}", "paper gkde", None, lambda h=h: simulate(h))
        for h in (0.1, 0.2, 0.3, 0.5)
    }
    rows = [[h, *(number([record], key, ".2e") for key in columns)] for h, record in records.items()]
    return table(["h", *columns.values()], rows)
