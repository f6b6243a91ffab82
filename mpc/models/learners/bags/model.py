"""A fitted bag classifier, which is the same at every site."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from mpc.models.learners.bags.distances import compute_distance_scores, compute_distances
from mpc.models.learners.bags.forms import Counts, create_form
from mpc.models.learners.bags.options import AGGREGATES, BagOptions
from mpc.ring import Floats


@dataclass(frozen=True)
class BagModel:
    """Each bag's `buckets` in use and their `weights`, which for CCVD are the class means."""

    options: BagOptions
    buckets: list[NDArray[np.intp]] = field(repr=False)
    weights: list[Floats] = field(repr=False)
    bias: Floats = field(repr=False)
    top: Floats = field(repr=False)  # The classifier on CCVD's distances. Otherwise it has no rows.

    def predict_probabilities(self, bags: Sequence[Counts]) -> Floats:
        """Return (rows, classes) probabilities. Values outside the buckets in use are ignored."""
        options, bags = self.options, select_buckets(bags, self.buckets)
        if options.model in AGGREGATES:
            distances = compute_distances(options, bags, self.weights)
            scores = compute_distance_scores(options, distances, self.top)
        else:
            forms = (create_form(options.form, counts, options.smoothing) for counts in bags)
            bag_scores = [f.compute_scores(w) for f, w in zip(forms, self.weights, strict=True)]
            scores = np.sum(bag_scores, axis=0)
        return softmax(scores + self.bias, axis=1)


def select_buckets(bags: Sequence[Counts], buckets: Sequence[NDArray[np.intp]]) -> list[Counts]:
    return [counts[:, indices] for counts, indices in zip(bags, buckets, strict=True)]
