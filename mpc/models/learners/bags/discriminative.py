"""The four forms trained on log p(class | bags), with an L2 penalty on all but the bias."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax

from mpc.models.learners.bags.forms import LinearForm
from mpc.models.learners.bags.options import BagOptions
from mpc.models.learners.descent import create_ridge_penalty, minimize_pooled_loss
from mpc.models.spec.stop import Stop
from mpc.protocols.aggregation.secure_sum import SecureSum
from mpc.ring import Floats


def fit_discriminative(
    sums: SecureSum,
    options: BagOptions,
    forms: Sequence[LinearForm],
    widths: Sequence[int],
    membership: Floats,
) -> tuple[list[Floats], Floats, Stop]:
    """Return each bag's weights, the bias and the stop reason. Opens: a sequence of gradients."""
    offsets, class_count = np.cumsum(widths), membership.shape[1]

    def compute_local_loss(point: Floats) -> tuple[float, Floats]:
        *weights, bias = np.split(point, offsets)
        pairs = list(zip(forms, weights, strict=True))
        scores = bias + sum(form.compute_scores(w) for form, w in pairs)
        log_probabilities = log_softmax(scores, axis=1)
        residuals = np.exp(log_probabilities) - membership
        gradients = [form.compute_gradient(w, residuals) for form, w in pairs]
        loss = -float(np.vdot(log_probabilities, membership))
        return loss, np.vstack([*gradients, residuals.sum(axis=0)])

    # Two classes have weights w / 2 and -w / 2, where logistic regression penalises w.
    is_binary_logistic = class_count == 2 and options.form in ("bernoulli", "multinomial")
    strength = np.append(np.full(offsets[-1], options.l2 * (1 + is_binary_logistic)), 0)[:, None]
    start = np.zeros((len(strength), class_count))
    penalty = create_ridge_penalty(strength)
    point, stop = minimize_pooled_loss(sums, compute_local_loss, penalty, start, options.steps)
    *weights, bias = np.split(point, offsets)
    return weights, bias[0], stop
