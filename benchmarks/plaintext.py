"""A problem in the clear: its model matrix, and the reference fit for every tool."""

import numpy as np
from formulaic import model_matrix
from problems import TWEEDIE_POWER
from statsmodels.genmod import families

_STEPS = 200
_TOLERANCE = 1e-8  # In standard errors.
_BLOCK = 1 << 14


def get_statsmodels_family(name):
    log = families.links.Log()
    return {
        "bernoulli": families.Binomial(),
        "poisson": families.Poisson(),
        "gamma": families.Gamma(log),
        "tweedie": families.Tweedie(log, TWEEDIE_POWER),
        "gaussian": families.Gaussian(),
    }[name]


class PlaintextDesign:
    """The model matrix of the complete rows. The first column of `x` is the intercept."""

    def __init__(self, problem):
        table = problem.table.dropna()
        if all(term in table.select_dtypes("number") for term in problem.terms.split(" + ")):
            self.names = ["Intercept", *problem.terms.split(" + ")]
            self.x = table.assign(Intercept=1.0)[self.names].to_numpy(float)
        else:
            matrix = model_matrix(problem.terms, table, output="numpy")
            self.names, self.x = list(matrix.model_spec.column_names), np.asarray(matrix, float)
        self.y, rows = table.y.to_numpy(float), len(table)
        self.offset = table.eval(problem.offset).to_numpy() if problem.offset else np.zeros(rows)
        self.weights = table.eval(problem.weights).to_numpy() if problem.weights else np.ones(rows)


class ReferenceFit:
    """Fisher scoring, which from the coefficients of a good fit needs only a few steps."""

    def __init__(self, problem, start):
        self._design = d = PlaintextDesign(problem)
        self._family = family = get_statsmodels_family(problem.family)
        beta = self._to_vector(start)
        for _ in range(_STEPS):
            mean = self._compute_mean(beta)
            weights = d.weights * family.weights(mean)
            residuals = (d.y - mean) * family.link.deriv(mean)
            blocks = (slice(k, k + _BLOCK) for k in range(0, len(mean), _BLOCK))
            inverse = np.linalg.inv(sum(d.x[b].T * weights[b] @ d.x[b] for b in blocks))
            known = problem.family in ("bernoulli", "poisson")
            scale = 1 if known else weights @ residuals**2 / (len(mean) - len(beta))
            step = inverse @ (weights * residuals @ d.x)
            errors = np.sqrt(scale * inverse.diagonal())
            beta = beta + step
            if np.max(np.abs(step) / errors) < _TOLERANCE:
                break
        else:
            raise RuntimeError("the exact fit did not converge")
        self._beta, self._errors = beta, errors

    def measure_error(self, coefficients):
        """Return the largest error in standard errors, and the relative excess deviance."""
        beta = self._to_vector(coefficients)
        return {
            "error": float(np.max(np.abs(beta - self._beta) / self._errors)),
            "gap": float(self._compute_deviance(beta) / self._compute_deviance(self._beta) - 1),
        }

    def _to_vector(self, coefficients):
        return np.array([coefficients[name] for name in self._design.names], float)

    def _compute_mean(self, beta):
        return self._family.fitted(self._design.x @ beta + self._design.offset)

    def _compute_deviance(self, beta):
        return self._family.deviance(self._design.y, self._compute_mean(beta), self._design.weights)
