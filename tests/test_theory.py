import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import blobs, classifier, configure
from scipy.stats import multivariate_normal

from continual_jax import experiment
from continual_jax.report import write_report
from continual_jax.run.scalars import read_scalars
from gkde_jax import kde_log_density
from gkde_jax.theory import kde_bias, kde_variance
from oddl_jax import ODDL, theory

KEY = jax.random.key(0)
COVARIANCE = np.array([[1.0, 0.5], [0.5, 2.0]])
POINTS = np.array([[0.0, 0.0], [0.3, -0.4], [2.0, 1.0]], np.float32)


def gaussian(z):
    return jax.scipy.stats.multivariate_normal.pdf(z, jnp.zeros(2), COVARIANCE)


def exact_moments(h, n):
    """A Gaussian kernel on Gaussian data has a closed-form bias and variance."""
    mean = multivariate_normal(cov=COVARIANCE + h).pdf(POINTS)
    square = multivariate_normal(cov=COVARIANCE + h / 2).pdf(POINTS) / np.sqrt(np.linalg.det(4 * np.pi * h))
    return mean - multivariate_normal(cov=COVARIANCE).pdf(POINTS), (square - mean**2) / n


@pytest.mark.parametrize("bandwidth", [0.03, np.array([0.02, 0.04]), np.array([[9, 3], [3, 4]]) * 1e-4])
def test_equation_11_is_the_limit_of_the_exact_moments(bandwidth):
    bias, variance = exact_moments(bandwidth if np.ndim(bandwidth) == 2 else np.eye(2) * bandwidth**2, 500)
    np.testing.assert_allclose(kde_bias(gaussian, POINTS, bandwidth), bias, rtol=0.01)
    np.testing.assert_allclose(kde_variance(gaussian, POINTS, bandwidth, 500), variance, rtol=0.01)


def test_equation_11_predicts_a_simulation():
    anchors = np.random.default_rng(0).multivariate_normal([0, 0], COVARIANCE, (2000, 2000))
    estimates = np.exp(kde_log_density(POINTS, np.float32(anchors), 0.18), dtype=np.float64)
    bias, error = (
        estimates.mean(1) - multivariate_normal(cov=COVARIANCE).pdf(POINTS),
        estimates.std(1) / 2000**0.5,
    )
    assert (np.abs(bias) > 4 * error).all()
    assert (np.abs(bias - kde_bias(gaussian, POINTS, 0.18)) < 3 * error).all()
    np.testing.assert_allclose(kde_variance(gaussian, POINTS, 0.18, 2000), estimates.var(1), rtol=0.15)


def domain(rng, hypotheses=4, size=40):
    """Hypotheses of mixed quality."""
    labels = rng.integers(3, size=size)
    wrong = rng.random((hypotheses, size)) < rng.random((hypotheses, 1))
    return theory.Domain(
        np.where(wrong, rng.integers(3, size=wrong.shape), labels), labels, rng.random(size) < 0.8
    )


def stack(domains):
    return jax.tree.map(lambda *fields: np.stack(fields), *domains)


def oracle(model, source, target):
    (s, source_labels), (t, target_labels) = (
        (d.predictions[:, d.mask], d.labels[d.mask]) for d in (source, target)
    )
    risks = list(zip((s != source_labels).mean(1), (t != target_labels).mean(1), strict=True))
    m, p = risks.index(min(risks)), (t != target_labels).mean(1).argmin()
    gaps = [abs((s[a] != s[b]).mean() - (t[a] != t[b]).mean()) for a in range(len(s)) for b in range(len(s))]
    return (s[model] != s[m]).mean(), max(gaps), (t[p] != t[m]).mean() + (t[p] != target_labels).mean()


@pytest.mark.parametrize("seed", range(5))
def test_the_bounds_match_an_oracle_and_hold(seed):
    rng = np.random.default_rng(seed)
    sources, targets = [domain(rng) for _ in range(3)], [domain(rng, size=57) for _ in range(5)]
    bounds = theory.mixture_bounds(stack(sources), stack(targets), KEY)
    expected = np.array(
        [[oracle(k, source, target) for k, source in enumerate(sources)] for target in targets]
    )
    got = np.stack([bounds.source_risk, bounds.discrepancy, bounds.combined_error], -1)
    np.testing.assert_allclose(got, expected, atol=1e-6)
    risks = np.array([(d.predictions != d.labels)[:3, d.mask].mean(1) for d in targets])
    np.testing.assert_allclose(theory.risk(*targets[0])[:3], risks[0], atol=1e-6)
    assert (risks <= bounds.empirical + 1e-6).all()

    likelihoods, totals = rng.random(risks.shape), expected.sum(-1)
    excess = totals[range(5), likelihoods.argmax(1)] - totals.min(1)
    np.testing.assert_allclose(theory.routing_excess(bounds.empirical, likelihoods), excess, atol=1e-6)
    assert not theory.routing_excess(bounds.total, -bounds.total).any()


def test_the_complexity_matches_an_enumeration_of_the_signs():
    values, mask = np.random.default_rng(0).random((5, 12)), np.arange(12) < 10
    signs = np.array(list(itertools.product([-1, 1], repeat=10)))
    exact = 2 * np.abs(signs @ values[:, :10].T).max(1).mean() / 10
    assert theory.rademacher_complexity(values, mask, KEY, 20_000) == pytest.approx(exact, rel=0.02)


def test_the_slack_is_equation_2s():
    # One hypothesis never disagrees with itself, which leaves the confidence term.
    alone = theory.Domain(np.zeros((1, 50), int), np.zeros(50, int), np.ones(50, bool))
    confidence = 3 * np.sqrt(np.log(4 / 0.1) / 100)
    assert theory.risk_bound(0, alone, alone, KEY, 0.1).total == pytest.approx(2 * confidence)
    # Two that always disagree add 4 × 2 E|Σσ| / m, and that sum is nearly normal.
    opposed = alone._replace(predictions=np.arange(2).repeat(50).reshape(2, 50))
    assert theory.sampling_slack(opposed, KEY, 0.1) - confidence == pytest.approx(
        8 * np.sqrt(2 / np.pi / 50), rel=0.25
    )


@pytest.mark.slow
def test_tracking_shows_a_single_model_forgetting_and_the_report_draws_it(tmp_path):
    data, finals = blobs(size=150), {}
    for name, overrides in [("mixture", {"discrepancy": "routed"}), ("single", {"max_components": 1})]:
        kind, config = configure("oddl-paper", track_risks=True, **overrides, **{"stream.num_tasks": 3})
        results = experiment.run(kind, config, data, tmp_path / name)
        events = [event for event in read_scalars(tmp_path / name) if "source_risk" in event]
        assert len(events) > 40
        for event, target in itertools.product(events, ["visited", "test"]):
            assert event[f"{target}_grouped_risk"] <= event[f"{target}_routed_bound"] + 1e-6
            assert event[f"{target}_ideal_bound"] <= event[f"{target}_routed_bound"] + 1e-6
        assert events[-1]["test_risk"] == pytest.approx(1 - results["accuracy"])
        finals[name] = events[-1] | results
    assert finals["single"]["num_components"] == 1
    assert finals["single"]["source_risk"] < 0.05
    assert finals["single"]["visited_risk"] > 3 * finals["mixture"]["visited_risk"]
    write_report([tmp_path], tmp_path / "report.html", [ODDL])
    assert {"risk-visited.png", "risk-test.png"} <= {
        path.name for path in (tmp_path / "report_figures").iterdir()
    }


def test_tracking_changes_no_prediction_survives_saving_and_is_not_exported(tmp_path):
    data, plain, tracked = blobs(), classifier("oddl-paper"), classifier("oddl-paper")
    tracked.config = tracked.config | {"track_risks": True}
    for model in (plain, tracked):
        model.fit(data.x_train, data.y_train)
    np.testing.assert_array_equal(plain.predict_proba(data.x_test), tracked.predict_proba(data.x_test))
    tracked.save(tmp_path / "whole")
    test = data.x_test, tracked.model_.class_numbers(data.y_test)
    loaded, kept = (
        m.method.risks(m.state, *test)
        for m in (type(tracked).load(tmp_path / "whole").model_, tracked.model_)
    )
    assert loaded == kept != {}
    tracked.export(tmp_path / "clean")
    parts = json.loads((tmp_path / "clean" / "manifest.json").read_text())["parts"]
    assert not [name for name in parts if name.startswith(("source", "visited"))]
    assert not type(tracked).load(tmp_path / "clean").holds_raw_samples_
