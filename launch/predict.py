"""Labels inputs with a saved model, as a CSV file. If they have labels, it also prints how well it did.

continual-predict --model=runs/gkde --input=photos/ --output=labels.csv
"""

import sys

from absl import flags
from etils import epath

from continual_jax.run.answers import Comparison, compare, label_column
from continual_jax.run.predictions import write_predictions
from continual_jax.storage.models import load_model
from continual_jax.storage.store import Store
from continual_launch.command import run_command
from continual_launch.methods import OWN, known_methods
from continual_launch.terminal import print_table

FLAGS = flags.FLAGS
flags.DEFINE_string("model", None, "A training run's workdir, or a saved model.", required=True)
flags.DEFINE_string(
    "input", None, "An image, a folder of images, a table, an .npy or an .npz.", required=True
)
flags.DEFINE_string("output", "predictions.csv", "The CSV file to write.")
flags.DEFINE_integer("top", 3, "How many of the likeliest labels each row has.", lower_bound=1)
flags.DEFINE_float("unknown_rate", 0.05, "The share of known classes' inputs that may be marked unknown.")
flags.DEFINE_string("label", "", "A table's column of true labels, if not the one that the model learned.")
flags.DEFINE_string("weights", None, "Where the backbone's pretrained weights are, if they have moved.")
flags.DEFINE_list("method", [], f"For a model that is not the library's: {OWN}.")
_CONFUSIONS = 10


def main() -> None:
    model = load_model(Store(FLAGS.model), known_methods(FLAGS.method), FLAGS.weights)[0]
    source = epath.Path(FLAGS.input)
    column = label_column(model, source, FLAGS.label)
    predicted = write_predictions(model, source, FLAGS.output, FLAGS.top, column, FLAGS.unknown_rate)
    print(f"Wrote {len(predicted)} rows to {FLAGS.output}")
    try:
        comparison = compare(model, source, column, predicted)
    except ValueError as error:  # The predictions are sound all the same.
        print(f"Not scored: {error}", file=sys.stderr)
        return
    if comparison:
        print_comparison(comparison)


def print_comparison(comparison: Comparison) -> None:
    totals, right, confusions, strangers = comparison
    recalls = sorted(((right[label] / total, label) for label, total in totals.items()), key=lambda r: r[0])
    print_table(
        ["Class", "Recall", "Inputs"],
        (
            [label, "not learned" if label in strangers else f"{recall:.2%}", f"{totals[label]:,}"]
            for recall, label in recalls
        ),
    )
    if confusions:
        commonest = confusions.most_common(_CONFUSIONS)
        print_table(["Class", "Taken for", "Inputs"], ([*pair, f"{count:,}"] for pair, count in commonest))
    print(f"Accuracy {right.total() / totals.total():.2%}, on {totals.total():,} labelled inputs")


def run() -> None:
    run_command(main, __doc__)


if __name__ == "__main__":
    run()
