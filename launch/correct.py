"""Corrects a saved model of default GKDE or default ODDL, without its old data.

continual-correct --model=runs/gkde --forget=cat --rename=puppy=dog --output=models/corrected

Several corrections are made in this order: --unlearn, --forget, --rename, --merge.
"""

import dataclasses
from typing import Any

import numpy as np
from absl import flags

from continual_jax import corrections
from continual_jax.data import load_for_run
from continual_jax.data.cells import as_number, as_text
from continual_jax.data.checks import label_key
from continual_jax.devices import library_settings
from continual_jax.model import Model
from continual_jax.run.taught import ids_in, sample_ids
from continual_jax.storage.models import load_model, save_model
from continual_jax.storage.store import Store
from continual_launch.command import run_command
from continual_launch.methods import METHODS

FLAGS = flags.FLAGS
flags.DEFINE_string("model", None, "A training run's workdir, or a saved model.", required=True)
flags.DEFINE_string(
    "output", None, "A new folder for the result, or that of --model to replace it.", required=True
)
flags.DEFINE_multi_string(
    "unlearn", [], "Samples to take back, with the labels that they had, as for --dataset."
)
flags.DEFINE_multi_string("forget", [], "A class to drop.")
flags.DEFINE_multi_string("rename", [], "OLD=NEW. Classes that end with one label are joined.")
flags.DEFINE_multi_string("merge", [], "Another saved model with the same backbone, to add.")
flags.DEFINE_string("weights", None, "Where the backbone's pretrained weights are, if they have moved.")


@library_settings()
def main() -> None:
    if not (FLAGS.unlearn or FLAGS.forget or FLAGS.rename or FLAGS.merge):
        raise ValueError("give at least one of --unlearn, --forget, --rename and --merge")
    source, output = Store(FLAGS.model), Store(FLAGS.output)
    if output.exists() and output.folder.resolve() != source.folder.resolve():
        raise ValueError(f"{output.folder} holds another model: choose a new folder")
    model, manifest = load_model(source, METHODS.values(), FLAGS.weights)
    for dataset in FLAGS.unlearn:
        model = _unlearn(model, manifest, dataset)
    if FLAGS.forget:
        model = corrections.forget(model, [_known_label(model, text) for text in FLAGS.forget])
    if FLAGS.rename:
        model = corrections.rename(model, _mapping(model, FLAGS.rename))
    for folder in FLAGS.merge:
        model = corrections.merge(model, load_model(Store(folder), METHODS.values(), FLAGS.weights)[0])
    save_model(model, output, known={manifest["checksum"]})
    print(f"Saved in {output.folder}: {len(model.labels):,} classes, from {len(manifest['labels']):,}.")


def _unlearn(model: Model, manifest: dict[str, Any], dataset: str) -> Model:
    """A command holds some samples out, so if the model has a record, only those in it are taken back."""
    stream = dataclasses.replace(model.config.stream, holdout=0, task_ids="")
    data = load_for_run(dataset, dataclasses.replace(model.config, stream=stream), manifest)
    x, y = data.x_train, data.y_train
    known = np.isin(sample_ids(x, y), ids_in(model.taught)) | (not len(model.taught))
    if not known.any():
        raise ValueError(f"the model's record has none of the samples in {dataset}, with those labels")
    print(f"Taking back {known.sum():,} of the {len(y):,} samples in {dataset}.")
    return corrections.unlearn(model, x, y, known.astype(np.float32))


def _label(model: Model, text: str) -> Any:
    """Among labels that are numbers, text that spells a whole number is that."""
    number = as_number(text) if model.labels.dtype.kind != "U" else None
    if isinstance(number, int | float) and float(number).is_integer():
        return int(text) if text.strip().lstrip("+-").isdecimal() else int(number)
    return text if label_key(text) in map(label_key, model.labels.tolist()) else as_text(text)


def _is_known(model: Model, text: str) -> bool:
    return label_key(_label(model, text)) in map(label_key, model.labels.tolist())


def _known_label(model: Model, text: str) -> Any:
    if not _is_known(model, text):
        raise ValueError(f"the model has no class {text!r}. For several, repeat the flag")
    return _label(model, text)


def _mapping(model: Model, pairs: list[str]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for pair in pairs:
        # A label may have = in it.
        cuts = [i for i, sign in enumerate(pair) if sign == "=" and _is_known(model, pair[:i])]
        if len(cuts) != 1 or not pair[cuts[0] + 1 :].strip():
            raise ValueError(
                f"--rename must be OLD=NEW, where OLD is just one of the model's classes; got {pair!r}"
            )
        old, new = _label(model, pair[: cuts[0]]), _label(model, pair[cuts[0] + 1 :])
        if mapping.setdefault(old, new) != new:
            raise ValueError(f"--rename gives {old!r} two names")
    return mapping


def run() -> None:
    run_command(main, __doc__)


if __name__ == "__main__":
    run()
