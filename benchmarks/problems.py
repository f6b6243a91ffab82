"""The tables and models that are timed, and their division between parties."""

import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

FAMILIES = "bernoulli", "poisson", "gamma", "tweedie", "gaussian"
TWEEDIE_POWER = 1.5
_MOTOR = "VehPower + VehAge + DrivAge + BonusMalus + VehBrand + VehGas + log(Density) + Region"


@dataclass(frozen=True)
class Problem:
    """The response is the column `y`. The label party lacks the columns in `second`."""

    table: pd.DataFrame
    terms: str
    second: list[str]
    family: str
    offset: str | None = None
    weights: str | None = None

    @property
    def formula(self):
        return f"y ~ {self.terms}"

    @property
    def options(self):
        named = {"family": self.family, "offset": self.offset, "weights": self.weights}
        return {name: value for name, value in named.items() if value}

    def split_columns(self):
        table = self.table.assign(id=np.arange(len(self.table)))
        second = table[["id", *self.second]].sample(frac=1, random_state=0)
        return {"a": table.drop(columns=self.second), "b": second}

    def split_rows(self, sites=3):
        return {f"site{k}": self.table[k::sites] for k in range(sites)}


@dataclass(frozen=True)
class Shape:
    """Written ROWSxCOLUMNS, or ROWSxCOLUMNSxLEVELS for a category besides."""

    rows: int
    width: int
    levels: int = 0

    @classmethod
    def from_text(cls, text):
        numbers = [int(number) for number in text.split("x")]
        if len(numbers) not in (2, 3) or min(numbers) < 2:
            raise ValueError(text)
        return cls(*numbers)

    def __str__(self):
        return f"{self.rows:,} x {self.width:,}" + f" and {self.levels} levels" * bool(self.levels)


def simulate_problem(shape, family, seed=0):
    """Standard normal columns, and a linear predictor with standard deviation near 0.5."""
    rng, rows, width = np.random.default_rng(seed), shape.rows, shape.width
    x = rng.normal(size=(rows, width))
    linear = x @ rng.normal(size=width) * 0.5 / np.sqrt(width)
    table = pd.DataFrame(x, columns=[f"x{j}" for j in range(width)], copy=False)
    if shape.levels:
        level = rng.integers(shape.levels, size=rows)
        linear += rng.normal(0, 0.2, shape.levels)[level]
        table["group"] = np.char.add("g", level.astype(str))
    names, mean = list(table), np.exp(linear)
    draw = {
        "bernoulli": lambda: rng.random(rows) < mean / (1 + mean),
        "poisson": lambda: rng.poisson(mean),
        "gamma": lambda: rng.gamma(2, mean / 2),
        "tweedie": lambda: rng.gamma(rng.poisson(2 * np.sqrt(mean)), np.sqrt(mean) / 2),
        "gaussian": lambda: rng.normal(linear),
    }
    table["y"] = draw[family]().astype(float)
    return Problem(table, " + ".join(names), names[width // 2 :], family)


def _read_motor(directory):
    policies = pd.read_csv(directory / "freMTPL2freq.csv.gz", index_col="IDpol")
    return policies, ["VehAge", "BonusMalus", "VehGas", "Region"]


def _load_frequency(directory):
    policies, second = _read_motor(directory)
    table = policies.rename(columns={"ClaimNb": "y"}).reset_index(drop=True)
    return Problem(table, _MOTOR, second, "poisson", offset="log(Exposure)")


def _load_pure_premium(directory):
    policies, second = _read_motor(directory)
    costs = pd.read_csv(directory / "freMTPL2sev.csv").groupby("IDpol").ClaimAmount.sum()
    premium = costs.reindex(policies.index, fill_value=0) / policies.Exposure
    table = policies.assign(y=premium).reset_index(drop=True)
    return Problem(table, _MOTOR, second, "tweedie", weights="Exposure")


def _load_credit(directory):
    table = pd.read_csv(directory / "give_me_some_credit.csv.gz").drop(columns="Id")
    table.columns = table.columns.str.replace("-", "_").str.replace("SeriousDlqin2yrs", "y")
    names = [name for name in table if name != "y"]
    return Problem(table, " + ".join(names), names[1::2], "bernoulli")


# By family: a title, and what reads the problem from a directory.
REAL = {
    "poisson": ("freMTPL2 frequency", _load_frequency),
    "tweedie": ("freMTPL2 Tweedie", _load_pure_premium),
    "bernoulli": ("Give Me Some Credit", _load_credit),
}


@contextmanager
def create_temporary_directory():
    with tempfile.TemporaryDirectory(prefix="ssglm-benchmark-") as directory:
        yield Path(directory)


def write_files(tables, directory, suffix):
    """Write each party's table with `suffix` "csv" or "parquet", and return the paths."""
    write = pyarrow.csv.write_csv if suffix == "csv" else pyarrow.parquet.write_table
    files = {name: directory / f"{name}.{suffix}" for name in tables}
    for name, table in tables.items():
        write(pa.Table.from_pandas(table, preserve_index=False), files[name])
    return files
