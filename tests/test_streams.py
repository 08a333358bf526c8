import numpy as np
import pytest
from helpers import blobs

from continual_jax.data import Dataset
from continual_jax.run import metrics
from continual_jax.run.streams import make_stream
from continual_jax.scores import Scores
from continual_jax.settings import StreamConfig

DATA = blobs(classes=7, size=100)


def stream(data=DATA, **settings):
    return make_stream(data, StreamConfig(**settings), seed=0)


def all_rows(stream):
    return np.concatenate([samples.rows for _, samples in stream.stages])


@pytest.mark.parametrize("scenario", ["split", "blurry", "recurring"])
def test_every_sample_comes_once(scenario):
    assert sorted(all_rows(stream(scenario=scenario))) == list(range(700))


def test_class_orders():
    def classes(**settings):
        return [sorted(set(samples.y)) for _, samples in stream(num_tasks=3, **settings).stages]

    assert classes() == [[0, 1, 2], [3, 4], [5, 6]]
    assert classes(class_order="6, 0,3,1,2,5,4") == [[0, 3, 6], [1, 2], [4, 5]]
    assert classes(order_seed=1) != classes()
    with pytest.raises(ValueError, match="check 6"):
        classes(class_order="0,1,2,3,4,5")
    with pytest.raises(ValueError, match="8 tasks need"):
        stream(num_tasks=8)


def test_renumbering_leaves_the_stream_alone():
    renamed = Dataset(DATA.x_train, 6 - DATA.y_train, DATA.x_test, 6 - DATA.y_test)
    np.testing.assert_array_equal(all_rows(stream(renamed, class_order="6,5,4,3,2,1,0")), all_rows(stream()))


def test_blurry_recurring_and_imbalanced():
    blurry = stream(scenario="blurry", blur=0.25)
    strays = np.concatenate([~np.isin(samples.y, blurry.classes[task]) for task, samples in blurry.stages])
    assert strays.mean() == pytest.approx(0.2, abs=0.04)
    assert [task for task, _ in stream(scenario="recurring", num_tasks=2, cycles=3).stages] == [0, 1] * 3
    sizes = np.bincount(DATA.y_train[all_rows(stream(scenario="imbalanced", imbalance=20))])
    assert (sizes.max(), sizes.min()) == (100, 5)


def test_each_task_has_one_permutation_for_training_and_test():
    same = Dataset(DATA.x_train, DATA.y_train, DATA.x_train, DATA.y_train)
    permuted = stream(same, scenario="permuted", num_tasks=2, samples_per_task=50)
    for (_, samples), test in zip(permuted.stages, permuted.tests, strict=True):
        assert len(samples) == 50
        np.testing.assert_array_equal(samples.x, test.x[samples.rows])
    first, second = (test.x for test in permuted.tests)
    assert (first != second).any()
    np.testing.assert_array_equal(np.sort(first), np.sort(second))


def test_validation_uses_no_test_sample():
    held = stream(validation=0.1)
    x = np.concatenate([test.x for test in held.tests] + [samples.x for _, samples in held.stages])
    assert sum(map(len, held.tests)) == 70
    assert sorted(x[:, 0]) == sorted(DATA.x_train[:, 0])


def test_the_three_accuracies_by_hand():
    route = np.array([[9.0, 0], [0, 1], [0, 1], [9, 0]])
    within = np.array(
        [[[1.0, 0, 0], [0, 1, 0]], [[0, 1, 0], [1, 0, 0]], [[1, 0, 0], [1, 0, 0]], [[0, 1, 2], [1, 0, 0]]]
    )
    scores = Scores.from_components(route, within, np.array([[0, 1, 2], [3, 4, 5]]))
    labels, classes = np.array([0, 1, 0, 1]), np.array([0, 1])
    assert metrics.accuracy(scores, labels) == 0.25
    assert metrics.grouped_accuracy(scores, labels) == 0.75
    assert metrics.best_component(scores, labels, classes) == 0
    assert metrics.within_task_accuracy(scores, labels, 0, classes) == 1


def test_forgetting_by_hand():
    matrix = np.array([[0.8, np.nan, np.nan], [0.9, 0.7, np.nan], [0.5, 0.8, 0.1]])
    assert metrics.forgetting(matrix) == pytest.approx([0.4, -0.1])
    assert not metrics.forgetting(matrix[:1, :1]).size
    matrix[:2] = np.nan
    assert not metrics.forgetting(matrix).size
