"""Isolates the effect of ODDL's sample selection from that of its trigger."""

import numpy as np

from continual_jax.backbones import Backbone
from continual_jax.data import Dataset
from continual_jax.run.streams import make_stream
from oddl_jax import ODDLConfig, PaperODDL


def selection_study(data: Dataset, selection: str, seed: int) -> dict[str, float]:
    """Paper ODDL on validation data, with a component frozen at each true boundary in place of Eq. 18.

    The memory's figures are means over the tasks' ends.
    """
    settings = {"selection": selection, "seed": seed, "threshold": 1e9, "stream.validation": 0.15}
    config = ODDLConfig.create("paper", settings)
    stream, backbone = (
        make_stream(data, config.stream, seed),
        Backbone.fit(config, np.asarray(data.x_train[:1])),
    )
    method, ages, shares = PaperODDL(config, backbone), [], []
    state = method.init(backbone.dimension, 10)
    for task, samples in stream.stages:
        count = len(samples) // config.round_size * config.round_size
        x = backbone.apply(samples[:count].x)
        state = method.update(state, x, samples.y[:count])[0]
        size, arrivals = int(state.memory.size), {row.tobytes(): i for i, row in enumerate(x)}
        ages.append(np.mean([count - arrivals[row.tobytes()] for row in np.asarray(state.memory.x)[:size]]))
        shares.append(np.bincount(np.asarray(state.memory.y)[:size]).max() / size)
        if task < len(stream.stages) - 1:
            state = method.expand_or_make_room(state, force=True)[0]

    right, routed, elbos = [], [], []
    for task, test in enumerate(stream.tests):
        scores = method.predictor(state).scores(backbone.apply(test.x))
        predictions = scores.predict()
        right.append(predictions == test.y)
        routed.append(np.isin(predictions, stream.classes[task]))
        elbos.append(scores.route[:, task + 1])  # The first component is frozen early, within task 0.
    figures = {
        "accuracy": right,
        "right_task": routed,
        "elbo": elbos,
        "age": [ages],
        "largest_share": [shares],
    }
    return {name: float(np.concatenate(values).mean()) for name, values in figures.items()}
