"""The subsampling, bag and selection examples recover the signal in small data sets."""

import subprocess
import sys

import numpy as np
import pandas as pd

from support.examples import EXAMPLES, parse_numbers


def run_example(name, directory, options):
    command = [sys.executable, EXAMPLES / f"{name}.py", *options.split()]
    return subprocess.check_output(command, cwd=directory, text=True, timeout=600)


def test_subsampling(tmp_path):
    output = run_example("subsampling", tmp_path, "--sizes 1000 --repeats 1")
    assert parse_numbers(output, "Components")[0] < 10
    r, error, _, precision, recall, _, specificity, failed = parse_numbers(output, "mVc ")
    assert (r, failed) == (1000, 0)
    assert error < 1
    assert min(precision, specificity) > 0.5
    assert recall > 0.15
    assert (tmp_path / "subsampling.html").read_text().count("<polyline") == 3


def test_bag_classifiers(tmp_path):
    """Each class has both words equally often, but only one mixes them in a bag."""
    words = ["a a a a", "a b a b", "b b b b", "b a b a"] * 30
    pd.DataFrame({"mixed": [0, 1] * 60, "words": words}).to_csv(tmp_path / "bags.csv", index=False)
    output = run_example(
        "bag_classifiers", tmp_path, "bags.csv --folds 2 --models multinomial polya"
    )
    assert parse_numbers(output, "multinomial")[0] < 0.65
    assert parse_numbers(output, "polya")[:2] == [1, 1]


def test_feature_selection(tmp_path):
    x = np.random.default_rng(0).normal(size=(600, 5))
    pd.DataFrame(x).assign(y=x[:, 0] * x[:, 1] > 0).to_csv(tmp_path / "crossed.csv", index=False)
    options = "--evaluations 150 --fireflies 10 --steps 40 --train-on iwof"
    output = run_example(
        "feature_selection", tmp_path, f"crossed.csv {options} --classifiers sacnn"
    )
    columns, *_, accuracy, _ = parse_numbers(output, "iwof  ")
    assert columns < 5
    assert accuracy > parse_numbers(output, "all  ")[5]
    assert parse_numbers(output, "iwof + sacnn")[5] > 0.8
