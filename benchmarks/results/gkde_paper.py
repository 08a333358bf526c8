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
#: The paper's network, and the reduced runs: the frozen one's side, and the fine-tuned one's settings.
_NETWORKS = {
    "ResNet-18": ("resnet18", 96, ("resnet18", 32, 3)),
    "ViT": ("vit_b16", None, ("vit_tiny", 64, 1)),
}


def gkde_accuracy(lab: Lab) -> str:
    claims, rows = [], []
    for benchmark, (dataset, preset, *figures) in _TABLE_1.items():
        for (network, (name, frozen_side, (small, side, epochs))), published in zip(
            _NETWORKS.items(), figures, strict=True
        ):
            full = Run("gkde", dataset, preset).but({"backbone.name": name})
            frozen = {"backbone.name": name} | ({"backbone.image_size": frozen_side} if frozen_side else {})
            tuned = full.but({"backbone.name": small, "backbone.image_size": side}, epochs=epochs)
            # Each run, and whether it needs an accelerator, as a hundred networks or a ViT-B/16 do.
            runs = {
                "paper": (full, True),
                f"paper, reduced to {side} px and {epochs} ep.": (tuned, benchmark == "TinyImageNet"),
                "paper, reduced to frozen": (
                    full.but(frozen, {"backbone.fine_tune": False}),
                    not frozen_side,
                ),
            }
            frozen |= {"stream.num_tasks": full.config.stream.num_tasks}
            for method, title in [("gkde", "default"), *((m, METHODS[m]) for m in ("ranpac", "slda", "ncm"))]:
                unadapted = {"backbone.adapt": False} if method == "gkde" else {}
                runs[f"{title}, frozen"] = Run(method, dataset).but(frozen, unadapted), not frozen_side
            ours = {
                title: lab.seeds(run.but(LAST_ROW_ONLY), 1, heavy) for title, (run, heavy) in runs.items()
            }
            whole, *reduced = list(ours.values())[:3]
            claims.append(Claim(f"{benchmark}, {network}", published, full, whole, reduced))
            rows += [
                [benchmark, f"`{runs[title][0].config.backbone.name}`", title, *run_cells(records)]
                for title, records in ours.items()
                if records
            ]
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
