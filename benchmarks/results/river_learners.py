"""River's learners under test-then-train."""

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
