"""Score credit risk from a bank's loans and a phone company's bills.

Fits SS-LR, logistic regression by mini-batch SGD on secret shares, then scores new applicants.

    python credit_scoring.py [DIRECTORY]

The model, report and scores are kept only if a directory is given.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from ssglm import Federation

FORMULA = "defaulted ~ log(income) + utilisation + housing + late_bills + years_as_customer"


def simulate_tables(rows: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Stand-ins for the two extracts. Each late bill multiplies the odds of default by 1.5."""
    rng = np.random.default_rng(seed)
    income, utilisation = rng.lognormal(10.5, 0.5, rows).round(), rng.beta(2, 3, rows).round(3)
    housing = rng.choice(["mortgage", "owner", "tenant"], rows)
    late, years = rng.poisson(rng.gamma(1, 1, rows)), rng.integers(0, 15, rows)
    log_odds = 4.2 - 0.7 * np.log(income) + 2 * utilisation + 0.4 * (housing == "tenant")
    log_odds += np.log(1.5) * late - 0.06 * years
    defaulted = np.where(rng.logistic(size=rows) < log_odds, "yes", "no")

    person = pd.Index([f"C{seed}-{i:06}" for i in range(rows)], name="person")
    bank = pd.DataFrame({"income": income, "utilisation": utilisation, "housing": housing}, person)
    bank["defaulted"] = defaulted
    bank.loc[rng.random(rows) < 0.03, "income"] = np.nan
    telco = pd.DataFrame({"late_bills": late, "years_as_customer": years}, person)
    # Each lacks some of the other's customers, and keeps its rows in its own order.
    return bank.sample(frac=0.9, random_state=rng), telco.sample(frac=0.85, random_state=rng)


def train_model(directory: Path) -> None:
    bank, telco = simulate_tables(30_000, seed=1)
    # A party's table can be a data frame, as here, or a CSV, Parquet or xlsx file.
    with Federation.local({"bank": bank, "telco": telco}, id="person") as federation:
        fit = federation.fit(
            FORMULA,
            family="bernoulli",
            solver="sgd",
            batch_size=1024,
            holdout=0.2,
            save=directory / "scorecard",
        )
    print(fit.summary())
    fit.report(directory / "scorecard.html")

    odds = fit.table().drop("Intercept")[["estimate", "lower", "upper"]].apply(np.exp)
    print("\nOdds ratios, with 95% intervals:", odds.round(3), sep="\n")
    assert fit.holdout  # Asked for above.
    print(f"\nHold-out AUC: {fit.holdout.auc:.3f}")


def score_applicants(directory: Path) -> None:
    """Later, with new applicants: the saved model scores them, and only the bank sees that."""
    bank, telco = simulate_tables(5_000, seed=2)
    outcomes = bank.pop("defaulted") == "yes"  # Not known until long after the decision.
    with Federation.local({"bank": bank, "telco": telco}, id="person") as federation:
        predictions = federation.predict(
            directory / "scorecard", to="bank", out=directory / "scores.csv"
        )
    print("", predictions.summary(), sep="\n")

    risk = predictions.scores.set_index("person")["prediction"].dropna()
    print()
    for decision, group in (("Accepted", risk[risk < 0.15]), ("Declined", risk[risk >= 0.15])):
        print(
            f"{decision}: {len(group):,} applicants, {group.mean():.1%} predicted to default,"
            f" {outcomes[group.index].mean():.1%} did"
        )


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        output = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        output.mkdir(parents=True, exist_ok=True)
        train_model(output)
        score_applicants(output)
