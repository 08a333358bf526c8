import re
import runpy
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

ROOT = Path(__file__).parents[1]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))


def test_own_training_loop():
    assert example("own_training_loop.py")["accuracy"] > 0.88


def test_drift_detector():
    assert [score > 0.15 for score in example("drift_detector.py")["scores"]] == [False, False, True]


def test_add_a_class():
    result = example("add_a_class.py")
    assert min(result["old"], result["new"]) > 0.95


def test_text_intents():
    assert example("text_intents.py")["answers"] == ["password", "refund", "delivery", "unknown"]


def test_drifting_table():
    result = example("drifting_table.py")
    assert [event.kind for event in result["model"].events_] == ["changed", "returned"]
    assert result["right"].mean() > 0.9


def test_the_readme_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (temple, flower), rng = load_sample_images().images, np.random.default_rng(0)
    scenes = {
        "photos/temple": temple[60:380, 80:400],
        "photos/garden": temple[230:, 440:],
        "kiwis": flower[70:400, 150:480],
    }
    for folder, scene in scenes.items():
        Path(folder).mkdir(parents=True)
        for i, (top, left) in enumerate(rng.integers(40, size=(8, 2))):
            Image.fromarray(scene[top : top + 150, left : left + 160]).save(f"{folder}/{i}.jpg")
    Image.fromarray(scenes["kiwis"][20:170, 20:180]).save("kiwi.jpg")
    Image.fromarray(rng.integers(256, size=(90, 120, 3), dtype=np.uint8)).save("bicycle.jpg")
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], names := {})
    assert names["model"].predict(["kiwi.jpg", "photos/temple/0.jpg"]).tolist() == ["kiwi", "temple"]
    assert names["model"].is_novel(names["queries"]).tolist() == [False, True]


def test_the_theory_examples(capsys):
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/theory.md").read_text(), re.DOTALL):
        exec(code, {})
    assert capsys.readouterr().out.startswith("0.5 0.5\n[-0.00159")


def test_the_architecture_example(capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)[1], {})
    assert float(capsys.readouterr().out) > 0.95
