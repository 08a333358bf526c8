"""Divides a task among the hosts. Each learns its share afresh, and all then merge the results alike."""

import functools
from typing import Any

import numpy as np

from continual_jax.backbones.extraction import host_features
from continual_jax.devices import from_each_host, num_hosts
from continual_jax.method import Correctable
from continual_jax.model import Model
from continual_jax.numerics.batching import BLOCK
from continual_jax.run.streams import Samples


def can_share(model: Model, count: int) -> bool:
    """A task-free method must see the stream in order. For a small task, the features are less to send."""
    method = model.method
    return isinstance(method, Correctable) and not method.task_free and 1 < num_hosts() <= count // BLOCK


def learn_in_shares(model: Model, task: Samples, cache_dir: str | None) -> Model:
    method, count = model.method, len(model.labels)
    assert isinstance(method, Correctable)
    # With whole classes on one host, their anchors are those that a single host would make.
    _, firsts, classes = np.unique(task.y, return_index=True, return_inverse=True)
    shares = np.array_split(np.argsort(firsts[classes], kind="stable"), num_hosts())

    def learn(host: int) -> Any:
        share = task[shares[host]]
        features = host_features(model.backbone.for_learning, share.batches(), cache_dir)
        blank = model.but(state=method.init(model.backbone.dimension, count))
        return blank.learn(features, model.class_numbers(share.y))[0].state

    merge = functools.partial(method.merge, numbers=np.arange(count))
    state = merge(
        model.state, functools.reduce(functools.partial(merge, one_task=True), from_each_host(learn))
    )
    return model.but(state=method.grow(state, model.backbone.dimension, count))
