"""A user's own tasks, from arrays, a table's column or folders."""

import itertools

import numpy as np
import pytest
from helpers import blobs
from PIL import Image

from continual_jax import experiment
from continual_jax.baselines import BASELINES
from continual_jax.data import Dataset, load_dataset, read_in_order
from continual_jax.data.tasks import UnusedDataWarning
from continual_jax.run.streams import make_stream
from continual_jax.settings import Config, StreamConfig

pytestmark = pytest.mark.filterwarnings("error::continual_jax.data.tasks.UnusedDataWarning")

DATA = blobs()
ARRAYS = {name: getattr(DATA, name) for name in ("x_train", "y_train", "x_test", "y_test")}
TRAIN, TEST = (np.resize([10, 2, 2], len(y)) for y in (DATA.y_train, DATA.y_test))


def npz(folder, **arrays):
    np.savez(folder / "data.npz", **ARRAYS, **arrays)
    return str(folder / "data.npz")


def stream(data, **settings):
    return make_stream(data, StreamConfig(**settings), 0)


@pytest.mark.parametrize(
    ("train", "test", "setting"),
    [
        ("task_train", "task_test", ""),
        ("t_train", "t_test", ""),
        ("train_domains", "test_domains", ""),
        ("site_train", "site_test", "site"),
    ],
)
def test_arrays_define_the_tasks(train, test, setting, tmp_path):
    tasks = stream(load_dataset(npz(tmp_path, **{train: TRAIN, test: TEST}), task_ids=setting))
    assert tasks.ids == ("2", "10")
    for (_, samples), tested, name in zip(tasks.stages, tasks.tests, (2, 10), strict=True):
        assert sorted(samples.rows) == np.flatnonzero(name == TRAIN).tolist()
        assert tested.rows.tolist() == np.flatnonzero(name == TEST).tolist()


def test_ids_work_with_orders_scenarios_and_validation():
    data = Dataset.from_arrays(**ARRAYS, task_train=TRAIN, task_test=TEST)
    assert stream(data, class_order="10,2").ids == stream(data, scenario="ordered").ids == ("10", "2")
    assert stream(data, scenario="ordered").stages[0].samples.rows[:3].tolist() == [0, 3, 6]
    assert [task for task, _ in stream(data, scenario="recurring").stages] == [0, 1, 0, 1]
    assert [set(TRAIN[test.rows]) for test in stream(data, validation=0.2).tests] == [{2}, {10}]
    assert data.fingerprint() != DATA.fingerprint()
    for settings in {"num_tasks": 5}, {"first_task": 2}, {"scenario": "permuted"}:
        with pytest.raises(ValueError, match="ids define"):
            stream(data, **settings)


def test_test_ids_follow_from_classes_and_an_unseen_domain_is_scored_at_the_end(tmp_path):
    by_class = Dataset.from_arrays(**ARRAYS, task_train=DATA.y_train % 2)
    assert [set(test.y) for test in stream(by_class).tests] == [{0, 2, 4}, {1, 3, 5}]
    ncm, path = BASELINES["ncm"], npz(tmp_path, task_train=TRAIN, task_test=np.resize([2, 10, 1], 120))
    results = experiment.run(ncm, ncm.config_type.create(), path, tmp_path / "run")
    assert (results["task_ids"], results["stage_sizes"]) == (["2", "10", "1"], [320, 160])
    assert [row.count(None) for row in results["accuracy_matrix"]] == [2, 0]


@pytest.mark.parametrize(
    ("arrays", "setting", "cause"),
    [
        ({"task_train": TRAIN}, "", "test samples need task ids too"),
        ({"task_test": TEST}, "", "training samples have none"),
        ({"task_train": TRAIN[1:]}, "", "each of the 480 samples"),
        ({"task_train": TRAIN / 3}, "", "an integer or text"),
        ({"task_train": TRAIN, "domain_train": TRAIN}, "", "could each be"),
        ({}, "site", "no task ids named 'site'"),
    ],
)
def test_bad_ids_are_refused(arrays, setting, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        load_dataset(npz(tmp_path, **arrays), task_ids=setting)


def test_no_array_is_passed_over_in_silence(tmp_path):
    with pytest.warns(UnusedDataWarning, match="not used: site_train, x_val"):
        load_dataset(npz(tmp_path, site_train=TRAIN, x_val=DATA.x_test))
    path = npz(tmp_path, task_train=TRAIN, task_test=TEST)
    with pytest.warns(UnusedDataWarning, match="not used: task_train, task_test"):
        assert not stream(load_dataset(path, task_ids="none")).ids
    with pytest.warns(UnusedDataWarning, match="not used: task_train, task_test"):
        list(read_in_order(path, Config()))


def test_a_column_defines_the_tasks_and_is_no_input(tmp_path):
    path, rows = tmp_path / "data.csv", [f"{i},{i % 2},day{9 + i % 3}" for i in range(90)]
    path.write_text("\n".join(["size,label,Domain", *rows]))
    data = load_dataset(str(path), task_ids="domain")
    tasks = stream(data)
    assert (data.x_train.columns.names, tasks.ids) == (("size",), ("day9", "day10", "day11"))
    for (task, samples), test in zip(tasks.stages, tasks.tests, strict=True):
        assert set(samples.x[:, 0] % 3) == set(test.x[:, 0] % 3) == {task}
    path.write_text("\n".join(["size,Domain,label", *rows]))
    with pytest.warns(UnusedDataWarning, match="'Domain' does not define the tasks"):
        load_dataset(str(path))
    path.write_text("\n".join(["size,label,Domain", *rows, "5,1,"]))
    with pytest.raises(ValueError, match="row 92 has no task id"):
        load_dataset(str(path), task_ids="Domain")


def folders(root, layout, count=1):
    """Each image's shade says whether its path has a 1 in it."""
    for pattern, i in itertools.product(layout.split(), range(count)):
        for parts in itertools.product(*(level.split(",") for level in pattern.split("/"))):
            root.joinpath(*parts).mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2), 100 * ("1" in "".join(parts)) + i).save(root.joinpath(*parts, f"{i}.png"))
    return str(root)


@pytest.mark.parametrize(
    ("layout", "setting"),
    [
        ("task0,task1/a,b", ""),
        ("images/domain_0,domain_1/a,b", ""),
        ("task0,task1/train,test/a,b", ""),
        ("train,val/task0,task1/a,b", ""),
        ("train,test/art,photo1/a,b", "folders"),
        ("art/a photo1/b", "folders"),
    ],
)
def test_folders_define_the_tasks(layout, setting, tmp_path):
    data = load_dataset(folders(tmp_path, layout, 12), holdout=0.4, task_ids=setting)
    tasks = stream(data)
    assert (set(data.y_train), len(tasks.ids)) == ({"a", "b"}, 2)
    for (task, samples), test in zip(tasks.stages, tasks.tests, strict=True):
        assert set(samples.x.ravel() // 100) == set(test.x.ravel() // 100) == {task}


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("a,b", "lacks a task or a class"),
        ("x/train/a,b y/a,b", "lay them out alike"),
        ("train/x/a y/a", "beside the splits"),
    ],
)
def test_unclear_task_folders_are_refused(layout, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        load_dataset(folders(tmp_path, layout), task_ids="folders")


def test_task_folders_are_no_classes_in_their_own_order_either(tmp_path):
    with pytest.warns(UnusedDataWarning, match="task ids .* are not used"):
        ((_, y),) = read_in_order(folders(tmp_path, "task0,task1/a,b"), Config())
    assert y.tolist() == list("abab")


def test_folders_that_look_like_domains_get_a_warning(tmp_path):
    with pytest.warns(UnusedDataWarning, match="task_ids=folders"):
        assert set(load_dataset(folders(tmp_path, "art,photo/a,b")).y_train) == {"art", "photo"}
