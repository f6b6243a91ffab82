"""Compare IWOF feature selection and SACNN with simpler methods, across three sites.

Every search may try as many masks at each site. Its selection is judged by five nearest neighbours,
the classifier that it searched with. Three classifiers are then trained on IWOF's selection and on
the filter's. All figures are on a quarter of the rows that no site has.

    python feature_selection.py [--evaluations 3000] [--fireflies 30] [--seed 0]
    python feature_selection.py madelon.csv.gz --response Class --evaluations 10000 --fireflies 100

A file's numeric columns are used, and its complete rows. The response must have two values.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from ssglm import Federation

SEARCHES = ["all", "filter", "random", "firefly", "iwof"]
CLASSIFIERS = ["logistic", "dense", "sacnn"]
FIGURES = ["precision", "recall", "F-measure", "G-mean", "accuracy"]


def simulate_table(rows=2400):
    """Of 30 columns, two matter alone, two only through their product, and the rest not at all."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 30))
    signal = x[:, 0] - x[:, 1] + 2.5 * x[:, 2] * x[:, 3]
    return pd.DataFrame(x), signal + rng.normal(size=rows) / 2 > 0


def read_data(args):
    table = pd.read_csv(args.file).dropna().sample(frac=1, random_state=args.seed)
    response = table.pop(args.response or table.columns[-1]).to_numpy()
    return table.drop(columns=args.drop).select_dtypes("number"), response == response.max()


def print_metrics(name, fit, predicted, truth):
    recall, specificity = predicted[truth].mean(), 1 - predicted[~truth].mean()
    precision = (predicted & truth).sum() / max(predicted.sum(), 1)
    harmonic = 2 * precision * recall / (precision + recall or 1)
    figures = (
        precision,
        recall,
        harmonic,
        np.sqrt(recall * specificity),
        np.mean(predicted == truth),
    )
    cells = "".join(f"{figure:11.3f}" for figure in figures)
    print(f"{name:18}{len(fit.selected):8}{cells}{fit.seconds.fit:9.1f}", flush=True)


def print_heading(title):
    print(f"\n{title:18} columns{''.join(f'{name:>11}' for name in FIGURES)}  seconds")


def run_study(x, y, args):
    x = x.set_axis([f"x{k + 1}" for k in range(x.shape[1])], axis=1).copy()
    holdout = len(y) // 4
    known, new = x[holdout:], x[:holdout]
    parts = {f"site{k + 1}": known.assign(y=y[holdout:])[k::3] for k in range(3)}
    budget = {"evaluations": args.evaluations, "fireflies": args.fireflies, "seed": args.seed}
    with (
        TemporaryDirectory() as directory,
        Federation.local(parts, progress=False) as sites,
        Federation.local({"scorer": new}, triples="two-party", progress=False) as scorer,
    ):
        print_heading("Search")
        selected = {}
        for search in SEARCHES:
            fit = sites.select("y ~ .", search=search, classifier="none", **budget)
            selected[search] = columns = fit.selected
            scaled = (x[columns] / known[columns].std()).to_numpy()
            _, nearest = KDTree(scaled[holdout:]).query(scaled[:holdout], 5)
            print_metrics(search, fit, y[holdout:][nearest].sum(axis=1) >= 3, y[:holdout])
        print_heading("Classifier")
        for search in args.train_on:
            formula = "y ~ " + " + ".join(selected[search])
            for kind in args.classifiers:
                options = {"classifier": kind, "steps": args.steps, "seed": args.seed}
                fit = sites.select(formula, search="all", save=directory, **options)
                scores = scorer.predict(directory, to="scorer").scores
                print_metrics(
                    f"{search} + {kind}", fit, scores.prediction.to_numpy() > 0.5, y[:holdout]
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="a CSV file")
    add("--response", help="by default its last column. The larger value is the positive class")
    add("--drop", nargs="+", default=[], metavar="COLUMN")
    add("--evaluations", type=int, default=3000, help="masks that each site may try")
    add("--fireflies", type=int, default=30)
    add("--train-on", nargs="+", choices=SEARCHES, default=["iwof", "filter"], metavar="SEARCH")
    add("--classifiers", nargs="+", choices=CLASSIFIERS, default=CLASSIFIERS)
    add("--steps", type=int, default=200, help="of each network's training")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    run_study(*(read_data(args) if args.file else simulate_table()), args)
