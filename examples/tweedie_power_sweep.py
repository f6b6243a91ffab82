"""Choose the Tweedie power for home claims, from an insurer's policies and a surveyor's records.

Deviances at different powers are not comparable, so the sweep scores each by profile likelihood.

    python tweedie_power_sweep.py [DIRECTORY]

The model and the report, which draws the profile, are kept only if a directory is given.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from ssglm import Federation

POWER, DISPERSION = 1.45, 60.0  # The variance of a cost is DISPERSION * mean ** POWER.


def simulate_tables(rows: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Stand-ins for the two extracts. A Tweedie cost is a Poisson number of gamma claims."""
    rng = np.random.default_rng(seed)
    rooms, building = rng.integers(1, 9, rows), rng.choice(["flat", "house"], rows)
    roof_age, flood_risk = rng.integers(0, 50, rows), rng.beta(1, 4, rows).round(3)
    mean = np.exp(4.5 + 0.1 * rooms + 0.3 * (building == "house") + 0.01 * roof_age + flood_risk)
    claims = rng.poisson(mean ** (2 - POWER) / (DISPERSION * (2 - POWER)))
    shape, scale = (2 - POWER) / (POWER - 1), DISPERSION * (POWER - 1) * mean ** (POWER - 1)
    cost = rng.gamma(claims * shape, scale)

    home = pd.Index([f"H{i:06}" for i in range(rows)], name="home")
    insurer = pd.DataFrame({"cost": cost, "rooms": rooms, "building": building}, home)
    surveyor = pd.DataFrame({"flood_risk": flood_risk, "roof_age": roof_age}, home)
    surveyor.loc[rng.random(rows) < 0.02, "flood_risk"] = np.nan
    # Each lacks some of the other's homes, and keeps its rows in its own order.
    return insurer.sample(frac=0.95, random_state=rng), surveyor.sample(frac=0.9, random_state=rng)


def run_study(directory: Path) -> None:
    insurer, surveyor = simulate_tables(12_000, seed=1)
    with Federation.local({"insurer": insurer, "surveyor": surveyor}, id="home") as federation:
        # Tries 1.1, 1.2, ... 1.9, or the `powers` given, and refines the best between them.
        sweep = federation.sweep(
            "cost ~ rooms + building + roof_age + flood_risk", save=directory / "model"
        )
    # The result is the fit at the best power, with the score of every power tried.
    print(sweep.summary())
    sweep.report(directory / "sweep.html")
    print(f"\nSimulated power: {POWER}; recovered: {sweep.best_power}")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        output = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        output.mkdir(parents=True, exist_ok=True)
        run_study(output)
