"""Compare mMSE, mVc and uniform subsampling, as Wang, Li and Zhou (2023) did, across three sites.

The error is the squared distance of the coefficients from those of the fit to all rows, on the same
principal components. The other figures are on a fifth of the rows that no site has.

    python subsampling.py [--sizes 600 1200 1800] [--repeats 8] [--out DIRECTORY]
    python subsampling.py taiwan_credit.csv.gz --response default_payment_next_month --drop ID

A file's numeric columns are used, and its complete rows. The plot is written to subsampling.html.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from ssglm import Federation
from ssglm.report.markup import create_element, serialize_html
from ssglm.report.plot import Axis, Plot

COLOURS = {"mMSE": "#3579c8", "mVc": "#1a9850", "uniform": "#d9730d"}
STYLE = """
body { font: 14px system-ui, sans-serif; max-width: 40rem; margin: 2rem auto } b { margin: 1em }
.plot { padding: 1em 1em 3em } svg { overflow: visible } .plot > svg { width: 100%; height: 45vh }
.grid { stroke: #8883 } text { text-anchor: middle } text.end { text-anchor: end }
polyline { fill: none; stroke-width: 2; vector-effect: non-scaling-stroke }
""" + "".join(f".{name} {{ color: {c}; stroke: {c} }}" for name, c in COLOURS.items())


def simulate_table(rows=50_000):
    """Loans with 30 columns that follow six factors. About one in ten defaults."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(rows, 6))
    x = factors @ rng.normal(size=(6, 30)) + rng.normal(size=(rows, 30))
    defaults = rng.logistic(size=rows) < factors @ [1.5, -1, 0.8, 0.5, -0.5, 0.3] - 3.5
    return pd.DataFrame(x).add_prefix("x"), pd.Series(defaults)


def read_data(args):
    table = pd.read_csv(args.file).drop(columns=args.drop).dropna().sample(frac=1, random_state=0)
    y = table.pop(args.response or table.columns[-1])
    return table.select_dtypes("number").copy(), y == y.max()


def measure_quality(fit, x, y):
    beta = pd.Series(fit.column_coefficients)
    flagged = x.to_numpy() @ beta.to_numpy()[1:] + beta["Intercept"] > 0
    hits = np.sum(flagged & y)
    return {
        "seconds": fit.seconds.fit,
        "precision": hits / max(flagged.sum(), 1),
        "recall": hits / y.sum(),
        "F1": 2 * hits / (flagged.sum() + y.sum()),
        "specificity": np.mean(~flagged[~y]),
    }


def run_study(x, y, args):
    held = len(y) // 5
    table, test = x.assign(event=y)[held:], (x[:held], y[:held].to_numpy())
    with Federation.local({f"site{k + 1}": table[k::3] for k in range(3)}, progress=False) as sites:
        whole = sites.subsample("event ~ .", sampling="all", variance=args.variance)
        print(whole.summary().partition("\nDisclosed")[0])
        yield {"sampling": "all", "r": whole.rows, "error": 0, **measure_quality(whole, *test)}
        for name in COLOURS:
            for r in args.sizes * args.repeats:
                fit = sites.subsample(
                    "event ~ .", sampling=name.lower(), size=r, variance=args.variance
                )
                error = ((fit.table().estimate - whole.table().estimate) ** 2).sum()
                figures = {"error": error, **measure_quality(fit, *test)} if fit.converged else {}
                yield {"sampling": name, "r": r, **figures, "failed": not fit.converged}


def build_page(errors):
    plot = Plot(Axis(errors.index), Axis([0, *errors.stack().dropna()]))
    for name in errors:
        plot.add_line(errors[name].dropna().items(), name)
    figure = plot.render_figure("Mean squared error of the coefficients", "", "Rows drawn, r")
    legend = create_element("p", *(create_element("b", name, css=name) for name in errors))
    body = serialize_html(create_element("body", figure, legend))
    return f"<!DOCTYPE html><style>{STYLE}</style>{body}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="a CSV file")
    parser.add_argument("--response", help="its last column by default; the larger value is 1")
    parser.add_argument("--drop", nargs="+", default=[], metavar="COLUMN")
    parser.add_argument("--sizes", nargs="+", type=int, default=[600, 1200, 1800], metavar="R")
    parser.add_argument("--repeats", type=int, default=8)
    parser.add_argument("--variance", type=float, default=0.8)
    parser.add_argument("--out", type=Path, default=Path(), metavar="DIRECTORY")
    args = parser.parse_args()
    records = pd.DataFrame(run_study(*(read_data(args) if args.file else simulate_table()), args))
    means = records.astype({"failed": float}).groupby(["sampling", "r"], sort=False).mean()
    print(means.to_string(float_format="{:.4f}".format, na_rep=""), end="\n\n")
    errors = means["error"].drop("all").unstack("sampling")[list(COLOURS)]
    for name in ("mMSE", "mVc"):
        print(f"Uniform's error over {name}'s: {(errors['uniform'] / errors[name]).mean():.2f}")
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "subsampling.html").write_text(build_page(errors), "utf-8")
    print(f"Plot: {args.out / 'subsampling.html'}")
