"""The options of `ssglm subsample`, `bags` and `select`. Their defaults are the SDK's."""

from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from mpc.models.learners.bags.options import DISTANCES, MODELS, BagOptions
from mpc.models.learners.selection.options import CLASSIFIERS, SEARCHES, SelectionOptions
from mpc.models.learners.subsampling.options import SAMPLINGS, SubsampleOptions


class _Flag(NamedTuple):
    name: str
    parameter: str  # Of the `Federation` method.
    default: object
    help: str | tuple[str, ...]  # A tuple lists the choices.


_L2 = "the penalty on the total loss, as scikit-learn's 1 / C"
_STEPS = "the limit, for a model that is trained on gradients"
_SUBSAMPLE_FLAGS = (
    _Flag("--sampling", "sampling", SubsampleOptions.sampling, SAMPLINGS),
    _Flag("--size", "size", SubsampleOptions.size, "rows to draw after the pilot"),
    _Flag("--pilot", "pilot", SubsampleOptions.pilot, "rows in the uniform pilot sample"),
    _Flag("--variance", "variance", SubsampleOptions.variance, "the share to be explained"),
)
_BAG_FLAGS = (
    _Flag("--model", "model", BagOptions.model, MODELS),
    _Flag("--separator", "separator", BagOptions.separator, "the delimiter of a cell's values"),
    _Flag("--buckets", "buckets", BagOptions.buckets, "the number of hash buckets"),
    _Flag("--min-rows", "min_rows", BagOptions.min_rows, "drop a bucket that fewer rows use"),
    _Flag("--smoothing", "smoothing", BagOptions.smoothing, "the count added to each bucket"),
    _Flag("--l2", "l2", BagOptions.l2, _L2),
    _Flag("--distance", "distance", BagOptions.distance, DISTANCES),
    _Flag("--steps", "steps", BagOptions.steps, _STEPS),
)
_SELECTION_FLAGS = (
    _Flag("--search", "search", SelectionOptions.search, SEARCHES),
    _Flag("--evaluations", "evaluations", SelectionOptions.evaluations, "masks that a site tries"),
    _Flag("--fireflies", "fireflies", SelectionOptions.fireflies, "the size of the swarm"),
    _Flag("--threshold", "threshold", SelectionOptions.threshold, "a column's minimum vote share"),
    _Flag("--classifier", "classifier", SelectionOptions.classifier, CLASSIFIERS),
    _Flag("--l2", "l2", SelectionOptions.l2, _L2),
    _Flag("--steps", "steps", SelectionOptions.steps, _STEPS),
    _Flag("--seed", "seed", SelectionOptions.seed, "seeds the searches and a network's weights"),
)


def add_learner_commands(
    add_command: Callable[[str, str], ArgumentParser],
) -> Iterator[ArgumentParser]:
    parser = add_command(
        "subsample", "fit a logistic model to principal components of sampled rows"
    )
    yield _add_flags(parser, "default ~ .", _SUBSAMPLE_FLAGS)
    parser = add_command("bags", "classify the sites' rows by bags of values")
    yield _add_flags(parser, "topic ~ title + tags", _BAG_FLAGS)
    parser = add_command("select", "select columns by the sites' vote, and train a classifier")
    yield _add_flags(parser, "spam ~ .", _SELECTION_FLAGS)


def _add_flags(parser: ArgumentParser, example: str, flags: Iterable[_Flag]) -> ArgumentParser:
    add = parser.add_argument
    add("formula", help=f'such as "{example}"')
    for name, parameter, default, help_text in flags:
        convert: Callable[[str], object] = type(default)
        if isinstance(help_text, tuple):
            convert, help_text = str.lower, ", ".join(help_text)
        default = "its words" if default == "" else default
        add(name, dest=parameter, type=convert, help=f"{help_text} (default: {default})")
    add("--where", action="append", metavar="CONDITION", help="use only such rows")
    add("--save", metavar="DIR", help="save the model here, for predict")
    return parser
