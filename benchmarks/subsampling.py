"""Time subsampled logistic fits beside the full row-split fit of the same formula.

The time is `seconds.fit`, which for a subsample includes the principal components of all rows.
Each is the median of the repeats, and the fits take turns, so that they meet the same machine.
The error is the mean squared gap from the full fit's predicted probabilities.
"""

import argparse
import statistics

import numpy as np
import pandas as pd
from scipy.special import expit
from usage import get_children_cpu

from ssglm import Federation

SAMPLINGS = "mvc", "mmse", "uniform", "all"


def simulate_table(rows, width, seed):
    """Columns that follow a third as many factors, and an event in about one row in ten."""
    rng, count = np.random.default_rng(seed), max(width // 3, 1)
    factors = rng.normal(size=(rows, count))
    x = rng.normal(size=(rows, width))
    x += factors @ rng.normal(0, 2.2 / np.sqrt(count), (count, width))
    return x, rng.logistic(size=rows) < factors @ rng.normal(0, 1.5 / np.sqrt(count), count) - 3


def time_subsample(federation, sampling, size):
    """Time the fit. The daemons' CPU time includes typing the columns; `seconds.fit` does not."""
    cpu = get_children_cpu()
    if sampling:
        fit = federation.subsample("y ~ .", sampling=sampling, size=size)
    else:
        fit = federation.fit("y ~ .", family="bernoulli", split="rows")
    if not fit.converged:
        raise SystemExit(f"the fit {fit.message}")
    beta = fit.column_coefficients if sampling else fit.coefficients
    return fit.seconds.fit, get_children_cpu() - cpu, np.array(list(beta.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="at all sites together")
    parser.add_argument("--columns", type=int, default=67)
    parser.add_argument("--sites", type=int, default=3)
    parser.add_argument("--size", type=int, default=1200, help="rows drawn after the pilot")
    parser.add_argument("--samplings", nargs="+", choices=SAMPLINGS, default=SAMPLINGS)
    parser.add_argument("--repeat", type=int, default=3)
    args = parser.parse_args()
    x, y = simulate_table(args.rows, args.columns, seed=0)
    table, kinds = pd.DataFrame(x).add_prefix("x").assign(y=y), [None, *args.samplings]
    parts = {f"site{k}": table[k :: args.sites] for k in range(args.sites)}
    with Federation.local(parts, progress=False) as federation:
        federation.subsample("y ~ x0 + x1")  # So that no timed fit waits for an import.
        runs = [
            [time_subsample(federation, kind, args.size) for kind in kinds]
            for _ in range(args.repeat)
        ]

    def compute_predictions(beta):
        return expit(beta[0] + x[:100_000] @ beta[1:])

    print("| Fit | Seconds | CPU seconds | Times faster | Error |\n|---|--:|--:|--:|--:|")
    full = statistics.median(repeat[0][0] for repeat in runs)
    for kind, own in zip(kinds, zip(*runs, strict=True), strict=True):
        times, cpus, betas = zip(*own, strict=True)
        seconds, cpu = statistics.median(times), statistics.median(cpus)
        error = np.mean(
            [
                (compute_predictions(beta) - compute_predictions(runs[0][0][2])) ** 2
                for beta in betas
            ]
        )
        name = f"Components, {kind}" if kind else f"Full, {args.rows:,} x {args.columns}"
        print(f"| {name} | {seconds:.2f} | {cpu:.2f} | {full / seconds:.1f} | {error:.1g} |")


if __name__ == "__main__":
    main()
