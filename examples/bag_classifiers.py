"""Cross-validate every classifier for bags of values, as Xin (2022) did, across three sites.

Without a file it uses generated blogs, and then two classes that differ only in concentration.

    python bag_classifiers.py [--folds 5] [--models polya ccvd-lr]
    python bag_classifiers.py ag_news_test.csv --formula "class ~ title + description"

With more than two classes, the AUC is the mean of each class's against the rest.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from ssglm import Federation

FORMS = ["bernoulli", "multinomial", "dirichlet", "polya"]
MODELS = ["mode", "ccvd-nb", "ccvd-lr", "dccvd-nb", "dccvd-lr", *FORMS]
MODELS += [f"discriminative-{form}" for form in FORMS]


def draw_polya_bags(rng, alphas, length):
    """A bag for each row of `alphas`. The smaller they are, the more a bag repeats itself."""
    draws = (rng.choice(len(a), rng.poisson(length) + 1, p=rng.dirichlet(a)) for a in alphas)
    return [" ".join(f"v{value}" for value in draw) for draw in draws]


def simulate_blogs(rows=900):
    """Each topic leans a little towards its own words and tags."""
    rng = np.random.default_rng(0)
    topic = rng.integers(0, 3, rows)
    table = pd.DataFrame({"topic": np.array(["arts", "news", "sport"])[topic]})
    for name, values, length in (("words", 150, 40), ("tags", 20, 3)):
        means = rng.lognormal(0, 0.4, (3, values)) / np.arange(1, values + 1) ** 0.7
        table[name] = draw_polya_bags(rng, 15 * (means / means.sum(axis=1)[:, None])[topic], length)
    return table


def simulate_concentrations(rows=600):
    """Both classes use all 20 values equally often, but one repeats a few in each bag."""
    bursty = np.arange(rows) % 2
    alphas = np.array([[3.0] * 20, [0.3] * 20])[bursty]
    words = draw_polya_bags(np.random.default_rng(1), alphas, 30)
    return pd.DataFrame({"style": np.array(["even", "bursty"])[bursty], "words": words})


def compute_auc(scores, events):
    ranks, count = scores.rank().to_numpy()[events], events.sum()
    return (ranks.mean() - (count + 1) / 2) / (len(events) - count)


def cross_validate(table, formula, models, args):
    """The sites fit without a fold and save the model, and another process scores that fold."""
    label = formula.partition("~")[0].strip()
    table = table.dropna(subset=label).sample(frac=1, random_state=0).reset_index(drop=True)
    table["fold"], truth = table.index // 3 % args.folds, table[label].astype(str).to_numpy()
    parts = {f"site{k + 1}": table[k::3] for k in range(3)}
    options = {"separator": args.separator, "smoothing": args.smoothing}
    if not args.file:
        options["buckets"] = 1 << 14  # Plenty for so few values.
    print(f"\n{formula}: {len(table):,} rows, {args.folds} folds")
    print(f"{'':28}accuracy    AUC  seconds a fit")
    with (
        TemporaryDirectory() as directory,
        Federation.local(parts, progress=False) as sites,
        Federation.local({"scorer": table}, triples="two-party", progress=False) as scorer,
    ):
        for model in models:
            folds, seconds = [], 0
            for k in range(args.folds):
                fit = sites.bags(
                    formula, model=model, where=f"fold != {k}", save=directory, **options
                )
                folds.append(scorer.predict(directory, to="scorer").scores[table.fold == k])
                seconds += fit.seconds.fit / args.folds
            scores = pd.concat(folds).sort_index()
            right = np.mean(scores.prediction.astype(str) == truth)
            area = np.mean(
                [compute_auc(scores[f"probability_{c}"], truth == c) for c in fit.classes]
            )
            print(f"{model:28}{right:8.3f}{area:7.3f}{seconds:15.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="a CSV file")
    parser.add_argument("--formula", help="by default, its first column against the others")
    parser.add_argument("--models", nargs="+", choices=MODELS, metavar="MODEL")
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--separator", default="", help="between values; by default, take words")
    parser.add_argument("--smoothing", type=float, default=1.0)
    args = parser.parse_args()
    if args.file:
        table = pd.read_csv(args.file)
        formula = args.formula or f"{table.columns[0]} ~ . - fold"
        cross_validate(table, formula, args.models or MODELS, args)
    else:
        cross_validate(simulate_blogs(), "topic ~ words + tags", args.models or MODELS, args)
        print("\nOnly concentration separates these classes, and the multinomial cannot see it.")
        cross_validate(simulate_concentrations(), "style ~ words", args.models or FORMS, args)
