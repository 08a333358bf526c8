import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import numpy as np
import pytest
from helpers import VARIANTS, blobs, classifier, configure, features

from continual_jax.experiment import run
from continual_jax.storage import files, parts, store
from continual_jax.storage.models import save_model
from gkde_jax import GKDEClassifier
from oddl_jax import ODDLClassifier

DATA = blobs()
FIXTURES = Path(__file__).parent / "fixtures"


def task(model, number):
    rows = DATA.y_train // 2 == number
    return model.partial_fit(DATA.x_train[rows], DATA.y_train[rows])


@pytest.fixture
def saved(tmp_path):
    task(task(GKDEClassifier(), 0), 1).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("variant", VARIANTS)
def test_format_1_opens_predicts_the_same_and_goes_on_learning(variant):
    """These models stand for what users have saved. Never regenerate them."""
    expected = np.load(FIXTURES / "format-1/expected.npz")
    model = type(classifier(variant)).load(FIXTURES / "format-1" / variant)
    np.testing.assert_allclose(model.predict_proba(expected["x"]), expected[variant], atol=1e-3)
    assert "new" in model.partial_fit(expected["x"] + 9, ["new"] * len(expected["x"])).predict(
        expected["x"] + 9
    )


@pytest.mark.parametrize("variant", ["gkde-paper", "oddl-paper"])
def test_frozen_parts_are_written_once(variant, tmp_path):
    def frozen():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("parts/*-0.*/**/*")}

    data = blobs(size=300)
    x, y = (
        data.x_train[np.argsort(data.y_train // 2, kind="stable")],
        np.sort(data.y_train // 2, kind="stable"),
    )
    model = classifier(variant).partial_fit(x[:1200], y[:1200])
    model.save(tmp_path)
    before = frozen()
    type(model).load(tmp_path).partial_fit(x[1200:], y[1200:]).save(tmp_path)
    assert before
    assert frozen() == before
    assert {path.name for path in tmp_path.glob("parts/*")} == set(
        store.Store(tmp_path).manifest()["parts"].values()
    )


@pytest.mark.parametrize("failing", ["part", "manifest"])
def test_a_full_disk_leaves_the_old_model(saved, monkeypatch, failing):
    def full(*_):
        raise OSError(28, "No space left on device")

    model = task(GKDEClassifier.load(saved), 2)
    with monkeypatch.context() as patch:
        patch.setattr(
            *((parts.ocp.Checkpointer, "save") if failing == "part" else (store, "write_text")), full
        )
        with pytest.raises(OSError, match="No space"):
            model.save(saved)
    assert len(GKDEClassifier.load(saved).classes_) == 4
    model.save(saved)
    assert len(GKDEClassifier.load(saved).classes_) == 6


@pytest.mark.parametrize("damage", ["missing", "truncated", "swapped", "unlisted"])
def test_damage_is_named(saved, damage):
    (first,), (second,) = saved.glob("parts/predictor.*"), saved.glob("parts/state.*")
    if damage == "truncated":
        largest = max((p for p in second.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
        largest.write_bytes(largest.read_bytes()[:100])
    elif damage == "unlisted":
        manifest = json.loads((saved / "manifest.json").read_text())
        del manifest["parts"]["state"]
        (saved / "manifest.json").write_text(json.dumps(manifest))
    else:
        shutil.rmtree(second)
    if damage == "swapped":
        shutil.copytree(first, second)
    with pytest.raises(ValueError, match="manifest.json is damaged" if damage == "unlisted" else "state"):
        GKDEClassifier.load(saved)


def test_a_newer_format_and_another_method_are_refused(saved):
    with pytest.raises(ValueError, match="another method, gkde"):
        ODDLClassifier.load(saved)
    manifest = saved / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        GKDEClassifier.load(saved)


def test_other_peoples_files_are_left_alone(saved):
    theirs = [saved / "notes.txt", saved / "parts/notes.txt"]
    for path in theirs:
        path.write_text("mine")
    model = task(GKDEClassifier.load(saved), 2)
    model.save(saved)
    (saved / "manifest.json").write_text("mine")
    with pytest.raises(ValueError, match="not a continual-jax manifest"):
        model.save(saved)
    assert {path.read_text() for path in [*theirs, saved / "manifest.json"]} == {"mine"}


@pytest.mark.slow
def test_a_moved_model_loads_on_four_devices_but_cannot_be_saved_while_locked(saved):
    moved = saved.rename(saved.with_name("moved"))
    script = f"""
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
from continual_jax.storage.models import save_model
from gkde_jax import GKDEClassifier
model = GKDEClassifier.load({str(moved)!r})
print(model.predict(3 * np.eye(12)).tolist())
other = GKDEClassifier(backbone="mlp", config={{"backbone.width": 12}}).fit(np.eye(12), np.arange(12))
with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
    got = jax.jit(lambda p, x: p.log_proba(x))(other.predictor_, jax.device_put(np.eye(12), jax.P("rows")))
assert (np.argmax(np.asarray(got), 1) == np.arange(12)).all()
model.save({str(moved)!r})
"""
    with store.Store(moved).locked():
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert json.loads(done.stdout) == GKDEClassifier.load(moved).predict(3 * np.eye(12)).tolist()
    assert "in use by another process" in done.stderr


def test_a_workdir_of_another_run_is_refused(tmp_path):
    first = run(*configure("gkde"), DATA, tmp_path)
    assert run(*configure("gkde"), DATA, tmp_path) == first
    with pytest.raises(ValueError, match="seed is 0 there, not 1"):
        run(*configure("gkde", seed=1), DATA, tmp_path)
    with pytest.raises(ValueError, match="different data"):
        run(*configure("gkde"), blobs(seed=1), tmp_path)


@pytest.mark.parametrize("variant", ["gkde-paper", "oddl-paper"])
def test_diverged_training_writes_no_model(variant, tmp_path):
    with pytest.raises(ValueError, match="diverged"):
        run(*configure(variant, learning_rate=1e37), DATA, tmp_path, checkpoint_seconds=0)
    assert not store.Store(tmp_path).exists()


def test_format_1_keeps_its_patch_features():
    folder = Path(__file__).parent / "fixtures/format-1"
    expected = np.load(folder / "patches.npz")
    got = features(GKDEClassifier.load(folder / "patches").model_.backbone, expected["x"])
    np.testing.assert_allclose(got, expected["features"], atol=2e-3)


class Dotted(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(12, name="layer1.0")(x) + self.param("a/b [0]", lambda _: np.zeros((0, 12))).sum(0)


@pytest.mark.parametrize("name", ["lr[0.1]", "[old] models/a", "back\\slash", "a*b? é%20", "x.__lock"])
def test_any_folder_and_any_layer_name_can_be_saved_again_and_loaded(name, tmp_path):
    model = task(GKDEClassifier(backbone=Dotted()), 0)
    model.save(tmp_path / name)
    task(model, 1).save(tmp_path / name)
    loaded = GKDEClassifier.load(tmp_path / name, Dotted())
    np.testing.assert_array_equal(loaded.predict_proba(DATA.x_test), model.predict_proba(DATA.x_test))
    assert len(list(tmp_path.iterdir())) == 1


def test_a_part_that_does_not_read_back_changes_no_saved_model(saved, monkeypatch):
    model, save = task(GKDEClassifier.load(saved), 2), parts.ocp.Checkpointer.save
    monkeypatch.setattr(
        parts.ocp.Checkpointer, "save", lambda self, path, packed: save(self, path, {"0": np.ones(1)})
    )
    with pytest.raises(OSError, match="the save failed"):
        model.save(saved)
    assert len(GKDEClassifier.load(saved).classes_) == 4


def test_a_live_part_outlasts_a_passing_error_and_a_damaged_one_is_mended(saved, monkeypatch):
    def failing(*_):
        raise OSError(5, "Input/output error")

    model = GKDEClassifier.load(saved)
    with monkeypatch.context() as patch:
        patch.setattr(parts.ocp.Checkpointer, "restore", failing)
        with pytest.raises(OSError, match="the save failed"):
            model.save(saved)
    assert len(GKDEClassifier.load(saved).classes_) == 4
    for _ in range(2):
        shutil.rmtree(saved / "parts" / store.Store(saved).manifest()["parts"]["state"] / "ocdbt.process_0")
        model.save(saved)
        assert len(GKDEClassifier.load(saved).classes_) == 4


def test_new_files_are_on_the_disk_before_the_manifest_moves_and_that_before_old_ones_go(saved, monkeypatch):
    model, old, synced = task(GKDEClassifier.load(saved), 2), set(saved.glob("parts/*")), {}
    manifest = (saved / "manifest.json").read_text()

    def note(descriptor):
        moved = (saved / "manifest.json").read_text() != manifest
        synced.setdefault((os.fstat(descriptor).st_ino, moved), all(path.exists() for path in old))

    monkeypatch.setattr(files.os, "fsync", note)
    model.save(saved)
    new = [path for part in set(saved.glob("parts/*")) - old for path in (part, *part.rglob("*"))]
    assert len(new) > 10
    assert all(synced[path.stat().st_ino, False] for path in [*new, saved / "parts", saved / "manifest.json"])
    assert synced[saved.stat().st_ino, True]


def test_a_load_that_a_save_overtakes_gets_one_whole_version(saved, monkeypatch):
    models = [GKDEClassifier.load(saved), task(GKDEClassifier.load(saved), 2)]
    pending, read = [models[1], models[0], models[1]], store.read_part

    def overtaken(path):
        if path.name.startswith("predictor") and pending:
            save_model(pending.pop().model_, store.Store(saved))
        return read(path)

    monkeypatch.setattr(store, "read_part", overtaken)
    loaded = GKDEClassifier.load(saved)
    np.testing.assert_array_equal(loaded.predict_proba(DATA.x_test), models[1].predict_proba(DATA.x_test))
    assert not pending


def test_a_failed_read_leaves_no_other_running(saved, monkeypatch):
    begun, ended = [], []

    async def first_fails(_, infos):
        begun.append(infos)
        await asyncio.sleep(0.05 * (len(begun) > 1))
        ended.append(infos)
        raise OSError(2, "No such file")

    monkeypatch.setattr(parts.ocp.type_handlers.NumpyHandler, "deserialize", first_fails)
    with pytest.raises(ValueError, match="cannot read"):
        parts.read_part(next(store.Store(saved).folder.glob("parts/state.*")))
    assert len(ended) == len(begun) > 1


def test_a_save_over_anothers_newer_save_is_refused(saved):
    first, second = task(GKDEClassifier.load(saved), 2), task(GKDEClassifier.load(saved), 0)
    first.save(saved)
    for write in (second.save, second.export):
        with pytest.raises(ValueError, match="has been saved to since"):
            write(saved / ".." / saved.name)
    task(first, 1).save(saved)
    assert len(GKDEClassifier.load(saved).classes_) == 6
    second.fit(DATA.x_train, DATA.y_train % 2).save(saved)


def test_a_cache_loses_its_least_recently_used_files(tmp_path):
    for age, name in enumerate(["b-cache", "c-cache", "a-cache", "notes"]):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (9 - age, 9 - age))
    files.trim_cache(tmp_path, "*-cache", 250)
    assert {path.name for path in tmp_path.iterdir()} == {"b-cache", "c-cache", "notes"}
