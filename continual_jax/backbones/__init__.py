"""Backbones turn inputs into what a method sees. They are fitted on the start of the stream, then frozen."""

from continual_jax.backbones.backbone import FITTING_SAMPLES, Backbone

__all__ = ["FITTING_SAMPLES", "Backbone"]
