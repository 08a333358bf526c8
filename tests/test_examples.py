import re
import runpy
from pathlib import Path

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


def test_the_readme_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {})
    assert float(capsys.readouterr().out.split()[0]) > 0.95


def test_the_theory_examples(capsys):
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/theory.md").read_text(), re.DOTALL):
        exec(code, {})
    assert capsys.readouterr().out.startswith("0.5 0.5\n[-0.00159")


def test_the_architecture_example(capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)[1], {})
    assert float(capsys.readouterr().out) > 0.95
