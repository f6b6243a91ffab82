"""Newton's method with its score and deviance in extended precision, as a reference."""

from decimal import Decimal, localcontext
from types import SimpleNamespace

import numpy as np


def to_decimals(values):
    return np.vectorize(lambda value: Decimal(float(value)), otypes=[object])(values)


def compute_unit_deviance(y, mean, family, power):
    def scale_log(count, expected):
        return count * (count / expected).ln() if count else 0

    if family == "gaussian":
        return (y - mean) ** 2
    if family == "bernoulli":
        return 2 * (scale_log(y, mean) + scale_log(1 - y, 1 - mean))
    if power == 1:
        return 2 * (scale_log(y, mean) - y + mean)
    if power == 2:
        return 2 * (y / mean - 1 - (y / mean).ln())
    low, high = 1 - power, 2 - power
    return 2 * (y**high / (low * high) - y * mean**low / low + mean**high / high)


def fit_exactly(x, y, family, start, offset=0, weights=1, power=None, intercept=True):
    """Run Newton's method from `start`, near the optimum. Attribute names match statsmodels'."""
    x = np.column_stack([np.ones(len(y))] * intercept + [np.reshape(x, (len(y), -1))])
    power = Decimal(power or {"poisson": 1, "gamma": 2}.get(family, 0))
    with localcontext(prec=40):
        y, offset, weights = (to_decimals(np.broadcast_to(v, len(x))) for v in (y, offset, weights))
        columns, beta = to_decimals(x), to_decimals(start)
        for _ in range(30):
            linear = columns @ beta + offset
            mean = linear if family == "gaussian" else np.exp(linear)
            slope, variance = (1, 1) if family == "gaussian" else (mean, mean**power)
            if family == "bernoulli":
                mean = mean / (1 + mean)
                slope = variance = mean * (1 - mean)
            score = (weights * (y - mean) * slope / variance) @ columns
            inverse = np.linalg.inv(x.T * (weights * slope**2 / variance).astype(float) @ x)
            step = inverse @ score.astype(float)
            beta = beta + to_decimals(step)
            if np.abs(x @ step).max() < 1e-11:
                break
        rows = zip(weights, y, mean, strict=True)
        deviance = float(sum(w * compute_unit_deviance(v, m, family, power) for w, v, m in rows))
        pearson = float(sum(weights * (y - mean) ** 2 / variance))
    scale = 1 if family in ("bernoulli", "poisson") else pearson / (len(y) - len(beta))
    errors = np.sqrt(np.diag(inverse) * scale)
    return SimpleNamespace(params=beta.astype(float), bse=errors, deviance=deviance, scale=scale)
