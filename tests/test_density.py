import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import lowered_products
from jax.sharding import AxisType, PartitionSpec
from scipy.special import logsumexp, softmax
from scipy.stats import gaussian_kde, multivariate_normal
from sklearn.neighbors import KernelDensity

from gkde_jax import density, kde_log_density, kde_loss
from gkde_jax.theory import kde_bias, kde_variance
from oddl_jax import theory

B, C, N, D = 13, 3, 17, 5
WEIGHTS = np.random.default_rng(2).standard_normal((B, C))


def problem(seed=0):
    rng = np.random.default_rng(seed)
    z, anchors = rng.standard_normal((B, D), np.float32), rng.standard_normal((C, N, D), np.float32)
    mask = rng.random((C, N)) < 0.7
    return z, anchors, mask


def bandwidth_of(kind):
    rng = np.random.default_rng(1)
    root = rng.standard_normal((D, D))
    choices = {"scalar": 0.7, "diagonal": rng.uniform(0.3, 2, D), "full": root @ root.T / D + 0.2 * np.eye(D)}
    return np.asarray(choices[kind], np.float32)


def oracle(z, anchors, bandwidth, mask):
    z, anchors, h = (np.asarray(a).astype(np.float64) for a in (z, anchors, bandwidth))
    kernel = multivariate_normal(cov=(h + h.T) / 2 if h.ndim == 2 else np.eye(D) * h**2)
    logs = [kernel.logpdf(z[:, None] - a[m]).reshape(len(z), -1) for a, m in zip(anchors, mask, strict=True)]
    return np.stack([logsumexp(log, 1) - np.log(log.shape[1]) for log in logs], 1)


def numerical_gradient(function, x):
    x = np.asarray(x, np.float64)
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(function(x + step) - function(x - step)) / 2e-6 for step in steps], x.shape)


@functools.partial(jax.jit, static_argnums=0)
def tiled_gradients(argnums, z, anchors, bandwidth, mask):
    """The gradients of the weighted sum of log-densities, and the log-densities."""

    def total(*arguments):
        values = kde_log_density(*arguments, mask=mask, block_size=12)
        return (values * WEIGHTS).sum(), values

    return jax.grad(total, argnums, has_aux=True)(z, anchors, bandwidth)


@contextlib.contextmanager
def strict_settings():
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (AxisType.Explicit,))
    with jax.numpy_rank_promotion("raise"), jax.enable_x64(True), jax.set_mesh(mesh):
        yield


KINDS = pytest.mark.parametrize("kind", ["scalar", "diagonal", "full"])


@KINDS
@pytest.mark.parametrize("block_size", [None, 5, 100, 500])
def test_matches_the_oracle_at_any_tile_size(kind, block_size):
    z, anchors, mask = problem()
    got = kde_log_density(z, anchors, bandwidth_of(kind), mask=mask, block_size=block_size)
    np.testing.assert_allclose(got, oracle(z, anchors, bandwidth_of(kind), mask), rtol=1e-4)


@KINDS
@pytest.mark.parametrize(
    ("shift", "gap", "dtype"), [(1e6, 0, "float32"), (0, 1e3, "float32"), (30, 0, "bfloat16")]
)
def test_keeps_its_digits(kind, shift, gap, dtype):
    z, anchors, mask = problem()
    z = jnp.asarray(z + shift + gap * (np.arange(B) % C)[:, None], dtype)
    anchors = jnp.asarray(anchors + shift + gap * np.arange(C)[:, None, None], dtype)
    got = kde_log_density(z, anchors, bandwidth_of(kind), mask=mask)
    assert got.dtype == jnp.float32
    np.testing.assert_allclose(got, oracle(z, anchors, bandwidth_of(kind), mask), rtol=1e-3)


def test_agrees_with_scikit_learn_and_scipy():
    z, anchors, _ = problem()
    expected = KernelDensity(bandwidth=0.6).fit(anchors[0]).score_samples(z)
    np.testing.assert_allclose(kde_log_density(z, anchors, 0.6)[:, 0], expected, rtol=1e-4)
    peer = gaussian_kde(anchors[0].T.astype(float))
    np.testing.assert_allclose(
        kde_log_density(z, anchors, peer.covariance)[:, 0], peer.logpdf(z.T), rtol=1e-4
    )


@KINDS
@pytest.mark.parametrize("argnums", [(0,), (0, 1, 2)], ids=["queries", "all"])
def test_gradients_match_finite_differences(kind, argnums):
    z, anchors, mask = problem()
    arguments = z, anchors, bandwidth_of(kind)

    def total(argument, value):
        return (oracle(*arguments[:argument], value, *arguments[argument + 1 :], mask) * WEIGHTS).sum()

    for argument, got in enumerate(tiled_gradients(argnums, *arguments, mask)[0]):
        expected = numerical_gradient(functools.partial(total, argument), arguments[argument])
        np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-3)


def wide_problem(layout, h):
    """Queries within a few bandwidths of anchors that lie very many bandwidths apart."""
    noise, anchors, mask = problem()
    if layout == "outlier":
        anchors *= h
        anchors[0, -1], mask[0, -1] = 1e6, True
    elif layout == "two modes":
        anchors = h * anchors + np.sign(anchors[..., :1])
    elif layout == "far classes":
        anchors = h * anchors + np.arange(C, dtype=np.float32)[:, None, None]
    z = anchors[mask][:: mask.sum() // B][:B] + h * noise
    return z, np.where(mask[..., None], anchors, np.nan), mask


def oracle_gradients(z, anchors, bandwidth, mask, weights=WEIGHTS):
    """The gradients of `(oracle * weights).sum()` in closed form, since no finite step suits every scale."""
    z, anchors, h = (np.asarray(a, np.float64) for a in (z, np.nan_to_num(anchors), bandwidth))
    precision = np.linalg.inv(h if h.ndim == 2 else np.eye(D) * h**2)
    gaps = anchors - z[:, None, None]
    pulls = gaps @ precision
    shares = softmax(np.where(mask, -0.5 * (gaps * pulls).sum(-1), -np.inf), 2) * weights[..., None]
    in_matrix = (np.einsum("bcn,bcni,bcnj->ij", shares, pulls, pulls) - weights.sum() * precision) / 2
    in_bandwidth = in_matrix if h.ndim == 2 else 2 * h * (np.diag if h.ndim else np.trace)(in_matrix)
    weighted = shares[..., None] * pulls
    return weighted.sum((1, 2)), -weighted.sum(0), in_bandwidth


@KINDS
@pytest.mark.parametrize("layout", ["spread", "outlier", "two modes", "far classes"])
def test_values_and_gradients_are_right_at_any_bandwidth(kind, layout):
    for h in (0.1, 0.03, 1e-2, 1e-3, 1e-5):
        z, anchors, mask = wide_problem(layout, h)
        arguments = z, anchors, bandwidth_of(kind) * np.float32(h ** (2 if kind == "full" else 1)), mask
        for argnums in [(0,), (0, 1, 2)]:
            gradients, values = tiled_gradients(argnums, *arguments)
            np.testing.assert_allclose(values, oracle(*arguments), rtol=1e-5, atol=1e-3)
            for got, expected in zip(gradients, oracle_gradients(*arguments), strict=False):
                np.testing.assert_allclose(got, expected, atol=1e-3 * np.abs(expected).max())


def test_a_narrow_kernel_scores_its_own_points_under_vmap():
    x, bandwidths = np.random.default_rng(0).standard_normal((300, 1), np.float32), np.logspace(0, -6, 13)
    got = jax.vmap(lambda h: kde_log_density(x, x[None], h)[:, 0])(bandwidths)
    expected = [KernelDensity(bandwidth=h).fit(x).score_samples(x) for h in bandwidths]
    np.testing.assert_allclose(got, expected, atol=1e-3)


def test_usual_problems_need_no_differences(monkeypatch):
    monkeypatch.setattr(density, "_from_differences", lambda *_: (jnp.nan, jnp.nan))

    @jax.jit
    def without_differences(z, anchors, h):
        kernels = density.prepare_kernels(anchors, h, np.arange(60).reshape(3, 20) < 35)
        return density.evaluate_kernels(kernels, z)[:, :2]

    z, anchors = np.split(np.random.default_rng(0).standard_normal((4, 20, 64), np.float32) + 100, [1])
    assert np.isfinite(without_differences(z[0], anchors, 1e-3)).all()
    assert np.isfinite(without_differences(anchors[0], anchors, 0.3)).all()
    assert np.isnan(without_differences(anchors[0], anchors, 1e-3)).any()


def test_vmap_keeps_the_differences_behind_a_branch_and_small():
    each = jax.vmap(jax.grad(lambda z, anchors: kde_log_density(z[None], anchors, 0.3).sum()), (0, None))
    compiled = jax.jit(each).lower(np.ones((500, 64), "f"), np.ones((2, 1500, 64), "f")).compile()
    assert "conditional(" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 500 * 3000 * 64


def test_the_loss_under_strict_ranks_x64_and_explicit_sharding():
    z, anchors, mask = wide_problem("two modes", 1e-4)
    z, labels = z[:12], np.arange(12) % C
    signs = (1 - 2 * np.eye(C)[labels]) / C

    def total(z, labels):
        losses = kde_loss(z, labels, anchors, 1e-4, mask=mask, priors=np.full(C, 1 / C), clip=-np.inf)
        return losses.sum(), losses

    with strict_settings():
        z_sharded, labels = jax.device_put((z, labels), PartitionSpec("batch"))
        gradient, losses = jax.jit(jax.grad(total, has_aux=True))(z_sharded, labels)
    assert (losses.dtype, losses.sharding) == (np.float32, labels.sharding)
    np.testing.assert_allclose(losses, (oracle(z, anchors, 1e-4, mask) * signs).sum(1), 1e-5, 1e-3)
    expected = oracle_gradients(z, anchors, 1e-4, mask, signs)[0]
    np.testing.assert_allclose(gradient, expected, atol=1e-3 * np.abs(expected).max())


def test_the_theory_under_strict_ranks_x64_and_explicit_sharding():
    @jax.jit
    def figures(z, labels):
        domain = theory.Domain(jnp.stack([labels, 1 - labels]), labels, labels >= 0)
        bound = theory.risk_bound(1, domain, domain, jax.random.key(0))
        return kde_bias(lambda x: (x * x).sum(), z, np.ones(2)), kde_variance(jnp.sum, z, 0.5, 2), bound

    with strict_settings():
        bias, variance, bound = figures(
            *jax.device_put((np.ones((12, 2)), np.arange(12) % 2), PartitionSpec("batch"))
        )
    np.testing.assert_allclose(bias, 2)
    np.testing.assert_allclose(variance, 1 / np.pi)
    np.testing.assert_allclose([bound.source_risk, bound.empirical], 1, atol=1e-6)


def test_second_derivatives():
    hessian = jax.jit(jax.hessian(lambda z, anchors: kde_log_density(z[None], anchors, 0.5)[0, 0]))
    for other in (1.0, 1e5):
        anchors = np.float32([[[1, 1], [other, other]]])
        np.testing.assert_allclose(hessian(np.zeros(2), anchors), -4 * np.eye(2), atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_anchor_order_and_masked_values_have_no_effect(seed):
    z, anchors, mask = problem(seed)
    h = bandwidth_of("scalar")
    order = np.random.default_rng(seed).permutation(N + 4)
    dirty = np.pad(
        np.where(mask[..., None], anchors, np.nan), [(0, 0), (0, 4), (0, 0)], constant_values=np.inf
    )
    got = kde_log_density(z, dirty[:, order], h, mask=np.pad(mask, [(0, 0), (0, 4)])[:, order])
    np.testing.assert_allclose(got, oracle(z, anchors, h, mask), rtol=1e-5)


@pytest.mark.parametrize("form", ["paper", "posterior"])
def test_an_empty_class_takes_no_part(form):
    z, anchors, mask = problem()
    mask[2], anchors[2] = False, np.nan
    assert np.isneginf(kde_log_density(z, anchors, bandwidth_of("scalar"), mask=mask)[:, 2]).all()
    labels = np.arange(B) % 2
    expected = kde_loss(z, labels, anchors[:2], 0.5, mask=mask[:2], form=form)
    np.testing.assert_allclose(kde_loss(z, labels, anchors, 0.5, mask=mask, form=form), expected, 1e-5, 1e-5)

    def total(z, anchors, h):
        return kde_loss(z, np.arange(B) % 3, anchors, h, mask=mask, form=form).sum()

    assert all(
        np.isfinite(a).all()
        for a in jax.tree.leaves(jax.jit(jax.value_and_grad(total, (0, 1, 2)))(z, anchors, 0.5))
    )


def test_both_losses_match_the_oracle():
    z, anchors, mask = problem()
    labels, priors = np.arange(B) % C, np.array([0.2, 0.3, 0.5])
    log_k, own = oracle(z, anchors, 0.4, mask), np.eye(C)[labels]
    assert (log_k < -12).any()
    assert (log_k > -12).any()
    paper = (np.maximum(log_k, -12) * priors * (1 - 2 * own)).sum(1)
    posterior = -np.log((softmax(log_k + np.log(priors), 1) * own).sum(1))
    for form, expected in {"paper": paper, "posterior": posterior}.items():
        got = kde_loss(z, labels, anchors, 0.4, mask=mask, priors=priors, form=form, clip=-12.0)
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def test_a_label_out_of_range_gives_nan():
    z, anchors, _ = problem()
    assert np.isnan(kde_loss(z[:3], np.array([-1, 0, C]), anchors, 0.5)).tolist() == [True, False, True]


def test_works_under_the_callers_transformations():
    z, anchors, _ = problem()
    labels, bandwidths = np.arange(B) % C, jnp.array([0.5, 1.0])
    gradient = jax.grad(lambda z, h: kde_loss(z, labels, anchors, h).sum())
    expected = np.stack([gradient(z, h) for h in (0.5, 1.0)])
    np.testing.assert_allclose(jax.jit(jax.vmap(gradient, (None, 0)))(z, bandwidths), expected, atol=1e-5)

    def scanned(z):
        return jax.lax.scan(lambda t, h: (t + kde_loss(z, labels, anchors, h).sum(), None), 0.0, bandwidths)[
            0
        ]

    np.testing.assert_allclose(jax.grad(scanned)(z), expected.sum(0), atol=1e-5)


@pytest.mark.parametrize("argnums", [(), (0,), (0, 1, 2)])
@pytest.mark.parametrize("anchors", [(200, 1500, 64), (1, 300_000, 64)])
def test_memory_does_not_grow_with_queries_times_anchors(argnums, anchors):
    def total(z, anchors, h):
        return kde_loss(z, jnp.zeros(len(z), int), anchors, h).sum()

    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(10_000, 64), anchors, ()]]
    compiled = jax.jit(jax.grad(total, argnums) if argnums else total).lower(*shapes).compile()
    # All the pairs would take 12 GB. An accelerator's tiles are larger than a CPU's.
    assert compiled.memory_analysis().temp_size_in_bytes < (1e9 if jax.default_backend() == "cpu" else 2.5e9)


def test_every_product_asks_for_full_precision():
    z, anchors, _ = problem()
    gradient = jax.grad(lambda z, anchors: kde_log_density(z, anchors, 0.5).sum(), (0, 1))
    products = lowered_products(gradient, z, anchors)
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(
    ("bandwidth", "message"),
    [
        (0.0, "positive"),
        (np.nan, "finite"),
        (-np.ones(D), "positive"),
        (np.ones(D + 1), "expected a scalar"),
        (2 * np.ones((D, D)) - np.eye(D), "positive definite"),
        (np.triu(np.ones((D, D))), "symmetric"),
    ],
)
def test_refuses_a_bad_bandwidth(bandwidth, message):
    z, anchors, _ = problem()
    with pytest.raises(ValueError, match=message):
        kde_log_density(z, anchors, bandwidth)
