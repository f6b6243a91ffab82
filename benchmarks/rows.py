"""Time a row-split expectile beside plain asymmetric least squares in NumPy on the pooled table.

Every ssglm figure is the first fit of new processes, with its standard errors; NumPy's has none.
Each time is the median of the repeats, and the two take turns, so that they meet the same machine.
"""

import argparse
import statistics
import time

import numpy as np
import pandas as pd
from usage import get_children_cpu

from ssglm import Federation

HEADER = "Sites x rows x columns", "tau", "Tool", "Seconds", "CPU seconds", "Rounds", "MB", "Error"


def simulate_table(rows, width, seed):
    """A column of ones and standard normal columns, with errors whose spread follows the first."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, width + 1))
    x[:, 0] = 1
    return x, x @ rng.uniform(-2, 2, width + 1) + rng.normal(size=rows) * np.exp(x[:, 1] / 4)


def run_numpy(x, y, tau):
    started, cpu = time.perf_counter(), time.process_time()
    weights, last, rounds = np.full(len(y), 0.5), None, 0
    while last is None or not np.array_equal(weights, last):
        weighted = x.T * weights
        beta = np.linalg.solve(weighted @ x, weighted @ y)
        weights, last, rounds = np.where(y > x @ beta, tau, 1 - tau), weights, rounds + 1
    return time.perf_counter() - started, time.process_time() - cpu, rounds, 0, beta


def run_ssglm(x, y, tau, sites):
    """Time the fit. The daemons' CPU time includes typing the columns; `seconds.fit` does not."""
    table = pd.DataFrame(x[:, 1:]).add_prefix("x").assign(y=y)
    with Federation.local({f"site{k}": table[k::sites] for k in range(sites)}) as federation:
        cpu = get_children_cpu()
        fit = federation.expectile("y ~ .", tau=tau)
        cpu = get_children_cpu() - cpu
    if not fit.converged:
        raise SystemExit(f"the fit {fit.message}")
    return fit.seconds.fit, cpu, fit.iterations, fit.bytes_sent, fit.table()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--size", default="5x200000x50", metavar="SITESxROWSxCOLUMNS", help="rows at each site")
    add("--taus", nargs="+", type=float, default=[0.9])
    add("--repeat", type=int, default=3)
    add("--seed", type=int, default=0, help="of the simulated data")
    args = parser.parse_args()
    sites, rows, width = map(int, args.size.split("x"))
    x, y = simulate_table(sites * rows, width, args.seed)
    print("|", " | ".join(HEADER), "|\n|" + "---|" * 3 + "--:|" * 5)
    for tau in args.taus:
        runs = [(run_ssglm(x, y, tau, sites), run_numpy(x, y, tau)) for _ in range(args.repeat)]
        error = max(
            np.max(np.abs(ours[-1].estimate - plain[-1]) / ours[-1].std_error)
            for ours, plain in runs
        )
        for name, own in zip(("ssglm", "NumPy"), zip(*runs, strict=True), strict=True):
            seconds, cpu, rounds, sent, _ = zip(*own, strict=True)
            times = (f"{statistics.median(values):.2f}" for values in (seconds, cpu))
            ours = (f"{max(sent) / 1e6:,.0f}", f"{error:.1g}") if name == "ssglm" else ("", "")
            line = f"{sites} x {rows:,} x {width}", f"{tau:g}", name, *times, str(max(rounds))
            print("|", " | ".join([*line, *ours]), "|", flush=True)


if __name__ == "__main__":
    main()
