"""One run of each tool that ssglm is compared with. Each gives a dict of figures.

The plaintext tools start from the joined table, and do what `seconds.fit` counts: the model matrix,
the fit, standard errors, the deviance and the null deviance. `solving` is their `fit` alone.
"""

import json
import subprocess
import time

import numpy as np
from plaintext import PlaintextDesign, get_statsmodels_family
from problems import TWEEDIE_POWER, create_temporary_directory

PEER_PROTOCOLS = {"dealer": "semi2k", "two-party": "cheetah"}


def time_statsmodels(problem):
    from statsmodels.api import GLM

    started = time.perf_counter()
    d, family = PlaintextDesign(problem), get_statsmodels_family(problem.family)
    offset = d.offset if problem.offset else None
    weights = d.weights if problem.weights else None
    model = GLM(d.y, d.x, family, offset=offset, var_weights=weights)
    result, solving = _time_call(model.fit)
    _ = result.bse, result.deviance, result.null_deviance
    return _build_result(started, solving, d.names, result.params)


def time_glum(problem):
    from glum import GeneralizedLinearRegressor, TweedieDistribution

    renamed = {"bernoulli": "binomial", "tweedie": TweedieDistribution(TWEEDIE_POWER)}
    model = GeneralizedLinearRegressor(alpha=0, family=renamed.get(problem.family, problem.family))
    started = time.perf_counter()
    d = PlaintextDesign(problem)
    x, rows = d.x[:, 1:], {"sample_weight": d.weights, "offset": d.offset}
    _, solving = _time_call(model.fit, x, d.y, **rows)
    mean = model.predict(x, offset=d.offset)
    model.std_errors(x, d.y, mu=mean, robust=False, **rows)
    for fitted in (mean, np.full_like(mean, np.average(d.y, weights=d.weights))):
        model.family_instance.deviance(d.y, fitted, d.weights)
    return _build_result(started, solving, d.names, [model.intercept_, *model.coef_])


def read_peer_flags(runner, triples, family):
    """Return the settings in the tuned.json beside `runner`, or None if it has none."""
    protocol = PEER_PROTOCOLS[triples]
    tuned = json.loads(runner.with_name("tuned.json").read_text())[protocol]
    return ["--protocol", protocol, *tuned[family]] if family in tuned else None


def time_secretflow(problem, python, runner, flags):
    """Time SecretFlow, which takes only numeric columns and gives no standard errors."""
    first = [name for name in problem.table if name not in ("y", *problem.second)]
    with create_temporary_directory() as directory:
        data, table = directory / "data.npz", problem.table
        np.savez(data, x0=table[first], x1=table[problem.second], y=table.y)
        command = [python, runner, data, "--family", problem.family, *flags]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip() or f"exit status {done.returncode}")
    result = json.loads(done.stdout.splitlines()[-1])
    slopes = zip([*first, *problem.second], result["coefficients"], strict=True)
    return {
        "seconds": result["fit_seconds"],
        "sent": result["bytes"],
        "coefficients": {"Intercept": result["intercept"], **dict(slopes)},
    }


def _time_call(function, *arguments, **options):
    started = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - started


def _build_result(started, solving, names, values):
    return {
        "seconds": time.perf_counter() - started,
        "solving": solving,
        "coefficients": dict(zip(names, map(float, values), strict=True)),
    }
