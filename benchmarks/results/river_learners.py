"""River's learners under test-then-train."""

import itertools

import numpy as np

LEARNERS = ("AMFClassifier", "ARFClassifier", "HoeffdingAdaptiveTreeClassifier", "SoftmaxRegression, scaled")


def river_answers(name: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each row's prediction from before it was learned."""
    from river import forest, linear_model, preprocessing, tree  # Only the `peers` extra has it.

    learners = (
        forest.AMFClassifier(seed=0),
        forest.ARFClassifier(seed=0),
        tree.HoeffdingAdaptiveTreeClassifier(seed=0),
        preprocessing.StandardScaler() | linear_model.SoftmaxRegression(),
    )
    learner, answers = learners[LEARNERS.index(name)], []
    for values, label in zip(x.tolist(), y.tolist(), strict=True):
        row = dict(enumerate(values))
        answers.append(learner.predict_one(row))
        learner.learn_one(row, label)
    return np.array(answers, object)


#: River's own data sets and generators, which played no part in tuning.
UNSEEN = {
    "Bananas": {},
    "Phishing": {},
    "Agrawal": {"classification_function": 2, "seed": 1},
    "Hyperplane": {"seed": 1, "n_drift_features": 4, "mag_change": 0.002},
    "LEDDrift": {"seed": 1, "noise_percentage": 0.1, "irrelevant_features": True, "n_drift_features": 4},
    "RandomRBFDrift": {"seed_model": 1, "seed_sample": 1, "n_classes": 4, "change_speed": 0.001},
}


def unseen_stream(name: str, count: int = 4000) -> tuple[np.ndarray, np.ndarray]:
    from river import datasets

    source = getattr(datasets.synth if UNSEEN[name] else datasets, name)(**UNSEEN[name])
    rows, labels = zip(*itertools.islice(source, count), strict=True)
    return np.array([list(row.values()) for row in rows], float), np.array(labels, int)
