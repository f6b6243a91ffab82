"""Price motor cover from an insurer's policies and a car maker's driving data.

Compares frequency x severity with one Tweedie model, then quotes for new customers.

    python insurance_pricing.py [DIRECTORY]

The extracts, models, reports and quotes are kept only if a directory is given.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from ssglm import Federation

FACTORS = "C(area, Treatment('town')) + I(age < 25) + bonus_malus + harsh_braking + night_share"


def simulate_tables(rows: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame, pd.Series]:
    """Stand-ins for the two extracts, and each policy's true yearly cost, which nobody has."""
    rng = np.random.default_rng(seed)
    area = rng.choice(["city", "rural", "suburb", "town"], rows)
    age, bonus_malus = rng.integers(18, 75, rows), rng.integers(50, 120, rows)
    braking, night = rng.gamma(2, 1, rows).round(2), rng.beta(2, 6, rows).round(3)
    exposure = rng.uniform(0.2, 1, rows).round(2)
    by_area = 0.3 * (area == "city") - 0.25 * (area == "rural")
    frequency = np.exp(-3 + by_area + 0.5 * (age < 25) + 0.01 * bonus_malus + 0.2 * braking)
    severity = 1500 * np.exp(0.8 * night)
    claims = rng.poisson(frequency * exposure)
    cost = rng.gamma(2 * claims, severity / 2).round(2)

    policy = pd.Index([f"P{seed}-{i:06}" for i in range(rows)], name="policy")
    insurer = pd.DataFrame({"area": area, "age": age, "bonus_malus": bonus_malus}, policy)
    insurer = insurer.assign(exposure=exposure, claims=claims, cost=cost)
    carmaker = pd.DataFrame({"harsh_braking": braking, "night_share": night}, policy)
    carmaker.loc[rng.random(rows) < 0.02, "night_share"] = np.nan
    # Each lacks some of the other's customers, and keeps its rows in its own order.
    return (
        insurer.sample(frac=0.95, random_state=rng),
        carmaker.sample(frac=0.9, random_state=rng),
        pd.Series(frequency * severity, policy),
    )


def run_study(directory: Path) -> None:
    insurer, carmaker, _ = simulate_tables(30_000, seed=1)
    files = {"insurer": directory / "policies.csv", "carmaker": directory / "driving.csv"}
    insurer.to_csv(files["insurer"])
    carmaker.to_csv(files["carmaker"])

    # Each file is opened by its owner's process alone. Policies are matched privately.
    with Federation.local(files, id="policy") as federation:
        frequency = federation.fit(
            f"claims ~ {FACTORS}",
            family="poisson",
            offset="log(exposure)",
            holdout=0.2,
            save=directory / "frequency",
        )
        # The car maker does not learn which policies pass the filter, and so who claimed.
        severity = federation.fit(
            "I(cost / claims) ~ harsh_braking + night_share",
            family="gamma",
            weights="claims",
            where="claims > 0",
            holdout=0.2,
            save=directory / "severity",
        )
        # tweedie_power_sweep.py shows how to choose the power.
        tweedie = federation.fit(
            f"I(cost / exposure) ~ {FACTORS}",
            family="tweedie",
            power=1.35,
            weights="exposure",
            holdout=0.2,
            save=directory / "tweedie",
        )
    fits = {"frequency": frequency, "severity": severity, "tweedie": tweedie}
    print(frequency.summary(), end="\n\n")
    for name, fit in fits.items():
        fit.report(directory / f"{name}.html")
        assert fit.holdout  # Asked for above.
        print(f"Hold-out Gini, {name}: {fit.holdout.gini:.3f} on {fit.holdout.rows:,} rows")

    # With log links, the two models' relativities multiply. The intercept's is the base rate.
    table = pd.DataFrame({name: fit.table()["relativity"] for name, fit in fits.items()})
    table = table.reindex(list(frequency.coefficients)).fillna(1)
    table.insert(2, "product", table["frequency"] * table["severity"])
    print("\nRelativities:", table.round(3).to_string(), sep="\n")


def quote_applicants(directory: Path) -> None:
    """Later, with new customers: the saved models score them, and only the insurer sees that."""
    insurer, carmaker, true_cost = simulate_tables(2_000, seed=2)
    applicants = insurer.drop(columns=["claims", "cost"]).assign(exposure=1.0)  # A year's cover.
    with Federation.local({"insurer": applicants, "carmaker": carmaker}, id="policy") as federation:
        scores = {
            name: federation.predict(directory / name, to="insurer").scores.set_index("policy")
            for name in ("frequency", "severity", "tweedie")
        }
    quotes = pd.DataFrame({name: table["prediction"] for name, table in scores.items()})
    quotes.insert(2, "product", quotes["frequency"] * quotes["severity"])
    quotes = quotes.dropna()  # A blank in a model's columns means no prediction.
    quotes.to_csv(directory / "quotes.csv")

    print(f"\nPure premiums for {len(quotes):,} new customers:", quotes.head().round(2), sep="\n")
    truth = true_cost[quotes.index]
    print(f"\nTrue mean cost: {truth.mean():.2f}")
    for name in ("product", "tweedie"):
        error = (quotes[name] / truth - 1).abs().mean()
        print(f"Mean premium, {name}: {quotes[name].mean():.2f}, typically off by {error:.1%}")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        output = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        output.mkdir(parents=True, exist_ok=True)
        run_study(output)
        quote_applicants(output)
