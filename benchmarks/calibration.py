"""Calibration and novelty detection of the default estimators.

python benchmarks/calibration.py --datasets=a.npz,b.npz
"""

import numpy as np
from absl import flags
from sklearn.metrics import roc_auc_score

from continual_jax.data import load_dataset
from continual_launch.command import run_command
from gkde_jax import GKDEClassifier
from oddl_jax import ODDLClassifier

FLAGS = flags.FLAGS
flags.DEFINE_list("datasets", ["digits"], "The data sets.")


def main() -> None:
    for name in FLAGS.datasets:
        data = load_dataset(name)
        *tasks, last = np.array_split(np.unique(data.y_train), 5)
        for model in (GKDEClassifier(), ODDLClassifier()):
            for classes in [*tasks, last]:
                if classes is last:  # A fifth of the classes are still unknown.
                    auroc = roc_auc_score(~np.isin(data.y_test, last), model.score_samples(data.x_test))
                rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(data.y_train, classes)))
                model.partial_fit(data.x_train[rows], data.y_train[rows])
            confidence = model.predict_proba(data.x_test).max(1)
            gaps = np.bincount(
                np.int32(confidence * 15).clip(0, 14),
                confidence - (model.predict(data.x_test) == data.y_test),
            )
            error = np.abs(gaps).sum() / len(confidence)
            print(f"{name} {type(model).__name__}: ECE {error:.1%}, AUROC {auroc:.3f}")


if __name__ == "__main__":
    run_command(main, __doc__)
