"""Labels inputs with a saved model. The CSV has input, label, probability and novelty.

continual-predict --model=runs/gkde --input=photos/ --output=labels.csv
"""

from absl import flags

from continual_jax.run.predictions import write_predictions
from continual_jax.storage.models import load_model
from continual_jax.storage.store import Store
from continual_launch.command import run_command
from continual_launch.methods import OWN, known_methods

FLAGS = flags.FLAGS
flags.DEFINE_string("model", None, "A training run's workdir, or a saved model.", required=True)
flags.DEFINE_string(
    "input", None, "An image, a folder of images, a table, an .npy or an .npz.", required=True
)
flags.DEFINE_string("output", "predictions.csv", "The CSV file to write.")
flags.DEFINE_string("weights", None, "Where the backbone's pretrained weights are, if they have moved.")
flags.DEFINE_list("method", [], f"For a model that is not the library's: {OWN}.")


def main() -> None:
    model = load_model(Store(FLAGS.model), known_methods(FLAGS.method), FLAGS.weights)[0]
    print(f"Wrote {write_predictions(model, FLAGS.input, FLAGS.output)} rows to {FLAGS.output}")


def run() -> None:
    run_command(main, __doc__)


if __name__ == "__main__":
    run()
