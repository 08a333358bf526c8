"""The layers that have gradients of their own, against float64."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import lowered_products

from continual_jax.backbones import Backbone, adapters
from continual_jax.backbones.extraction import host_features
from continual_jax.backbones.vision import RECIPES
from continual_jax.backbones.vit import ViT, with_transposed_kernels
from continual_jax.nn.convolution import convolution, max_pool
from continual_jax.nn.layers import bfloat16_matmul
from continual_jax.settings import Config
from gkde_jax import GKDEClassifier
from oddl_jax import ODDLClassifier


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def value_and_gradients(function, operands, cotangent):
    def both(*operands):
        value, pull_back = jax.vjp(function, *operands)
        return value, *pull_back(cotangent)

    return jax.jit(both)(*operands)


class Layer(nn.Module):
    options: tuple

    @nn.compact
    def __call__(self, x):
        return convolution(x, *self.options, use_bias=False, name="layer")


@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding", "pads"),
    [
        ((6, 40, 33, 8), 3, 1, 1, (1, 1)),
        ((3, 11, 14, 8), 3, 2, 1, (1, 1)),
        ((2, 13, 12, 3), 7, 2, 3, (3, 3)),
        ((2, 9, 11, 5), 4, 2, "SAME", (1, 2)),
        ((2, 9, 10, 5), 1, 2, 0, (0, 0)),
        ((2, 1, 2, 5), 3, 1, 1, (1, 1)),
        ((2, 2, 3, 5), 3, 2, 1, (1, 1)),
    ],
)
def test_a_convolution_and_its_gradients(shape, size, stride, padding, pads):
    x, kernel = normal(*shape), normal(size, size, shape[3], 4)
    padded = np.pad(np.float64(x), [(0, 0), pads, pads, (0, 0)])
    height, width = ((side - size) // stride + 1 for side in padded.shape[1:3])
    g = normal(len(x), height, width, 4)
    value, to_padded, to_kernel = np.zeros(g.shape), np.zeros(padded.shape), np.zeros(kernel.shape)
    for i, j in itertools.product(range(height), range(width)):
        window = np.s_[:, i * stride : i * stride + size, j * stride : j * stride + size]
        value[:, i, j] = np.einsum("nabc,abcf->nf", padded[window], kernel)
        to_padded[window] += np.einsum("nf,abcf->nabc", g[:, i, j], np.float64(kernel))
        to_kernel += np.einsum("nabc,nf->abcf", padded[window], g[:, i, j])
    to_x = to_padded[:, pads[0] :, pads[0] :][:, : shape[1], : shape[2]]

    @jax.default_matmul_precision("highest")
    def layer(x, kernel):
        return Layer((4, size, stride, padding)).apply({"params": {"layer": {"kernel": kernel}}}, x)

    for got, wanted in zip(value_and_gradients(layer, (x, kernel), g), (value, to_x, to_kernel), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * abs(wanted).max())


@pytest.mark.parametrize("method", ["gkde", "oddl"])
def test_the_papers_predictions_ask_for_full_precision(method):
    estimator = {"gkde": GKDEClassifier, "oddl": ODDLClassifier}[method]
    x, small = normal(50, 6), {"gkde": {"epochs": 1, "num_anchors": 4}, "oddl": {"hidden": 4, "steps": 1}}
    predictor = estimator("paper", config=small[method]).fit(x, np.arange(50) % 2).predictor_
    products = lowered_products(predictor.log_proba, x)
    assert products
    assert all("HIGHEST" in line for line in products)


def test_max_pooling_and_its_gradient():
    x, g = abs(normal(2, 7, 10, 3)), normal(2, 4, 5, 3)
    wanted = value_and_gradients(lambda x: nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))), [x], g)
    for pair in zip(value_and_gradients(lambda x: max_pool(x, 3, 2), [x], g), wanted, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-6)


@pytest.mark.parametrize("given", [False, True])
def test_bfloat16_products_round_only_their_operands(given):
    operands = normal(5, 70), normal(70, 9), normal(5, 9)
    a, b, g = (np.float64(operand.astype(jnp.bfloat16)) for operand in operands)
    transposed = operands[1].T if given else None
    found = value_and_gradients(lambda a, b: bfloat16_matmul(a, b, transposed), operands[:2], operands[2])
    for got, wanted in zip(found, (a @ b, g @ b.T, a.T @ g), strict=True):
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.fixture
def small_vit(monkeypatch):
    monkeypatch.setattr("continual_jax.backbones.backbone.has_bfloat16", lambda: True)
    monkeypatch.setitem(RECIPES, "vit_tiny", RECIPES["vit_tiny"]._replace(network=ViT(64, 4, depth=2)))
    settings = {"backbone.name": "vit_tiny", "backbone.image_size": 16, "backbone.weights": "random"}
    x = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
    return Backbone.fit(Config.create(overrides=settings), x), x


def test_a_vit_learns_in_bfloat16_and_predicts_in_float32(small_vit):
    backbone, x = small_vit
    assert "bf16" not in str(jax.make_jaxpr(backbone.apply)(x))
    full, mixed = (host_features(b, [x]) for b in (backbone, backbone.for_learning))
    assert 0 < np.linalg.norm(full - mixed) < 0.02 * np.linalg.norm(full)
    assert backbone.fingerprint != backbone.for_learning.fingerprint


def test_a_cpu_without_bfloat16_learns_in_float32(small_vit, monkeypatch):
    monkeypatch.setattr("continual_jax.backbones.backbone.has_bfloat16", lambda: False)
    assert small_vit[0].for_learning is small_vit[0]


def test_bytes_that_are_scaled_on_the_device_give_the_same_features(small_vit, monkeypatch):
    backbone, x = small_vit
    monkeypatch.setattr("continual_jax.backbones.extraction.on_cpu", lambda: False)
    np.testing.assert_allclose(host_features(backbone, [x[:3]]), backbone.apply(x[:3]), atol=1e-4)


def test_adapters_beside_their_layers_give_the_merged_gradient(small_vit):
    backbone, x = small_vit
    pairs = adapters.untrained(backbone.variables, 2, np.random.default_rng(0))
    pairs = jax.tree.map(lambda a: a + 0.05 * normal(*a.shape), pairs)
    learning, pixels, g = backbone.for_learning, backbone.prepare(x), normal(4, 64)
    variables = with_transposed_kernels(learning.variables)
    assert len(jax.tree.leaves(variables["transposed"])) == 9

    def beside(pairs):
        with adapters.applied(pairs):
            return learning.network.apply(variables, pixels)

    def merged(pairs):
        return backbone.network.apply(adapters.merged(backbone.variables, pairs), pixels)

    found, wanted = (jax.tree.leaves(value_and_gradients(f, [pairs], g)) for f in (beside, merged))
    for got, exact in zip(found, wanted, strict=True):
        assert np.linalg.norm(got - exact) < 0.03 * np.linalg.norm(exact)
