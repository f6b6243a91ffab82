"""Each example runs unmodified and recovers its simulated parameters."""

import re
import subprocess
import sys

import pandas as pd
import pytest

from support.examples import EXAMPLES, parse_numbers


def run_example(name, directory, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=180)
    assert process.returncode == 0, process.stderr
    assert "WARNING" not in process.stdout
    assert [path.name for path in directory.iterdir()] == list(arguments)
    return process.stdout


def test_insurance_pricing(tmp_path):
    output = run_example("insurance_pricing", tmp_path, "study")
    assert parse_numbers(output, "harsh_braking") == pytest.approx([1.22, 1, 1.22, 1.22], abs=0.05)
    assert parse_numbers(output, "night_share")[1] == pytest.approx(2.23, abs=0.3)
    assert parse_numbers(output, "Hold-out Gini, frequency")[0] == pytest.approx(0.28, abs=0.06)
    (truth,) = parse_numbers(output, "True mean cost")
    for model in ("product", "tweedie"):
        premium, percent_error = parse_numbers(output, f"Mean premium, {model}")
        assert premium == pytest.approx(truth, rel=0.05)
        assert percent_error < 10
    quotes = pd.read_csv(tmp_path / "study" / "quotes.csv")
    assert [len(quotes)] == parse_numbers(output, "Pure premiums for")
    assert "claims &gt; 0" in (tmp_path / "study" / "severity.html").read_text("utf-8")


def test_credit_scoring(tmp_path):
    output = run_example("credit_scoring", tmp_path)
    assert "SGD, converged" in output
    assert parse_numbers(output, "Hold-out AUC") == pytest.approx([0.73], abs=0.03)
    _, lower, upper = parse_numbers(output, "late_bills")
    assert 1.4 < lower < 1.5 < upper < 1.6
    assert parse_numbers(output, "Accepted")[1:] == pytest.approx([7.5, 7.5], abs=1)
    assert parse_numbers(output, "Declined")[1:] == pytest.approx([26, 26], abs=3)


def test_tweedie_power_sweep(tmp_path):
    output = run_example("tweedie_power_sweep", tmp_path)
    best, _, lower, upper = parse_numbers(output, "Best power")
    assert best == pytest.approx(1.45, abs=0.01)
    assert 1.42 < lower < 1.45 < upper < 1.48
    assert parse_numbers(output, "Dispersion") == pytest.approx([60], rel=0.1)


def test_expectile_study(tmp_path):
    options = "--sites", "3", "--rows", "900", "--columns", "3", "--out", tmp_path
    command = [sys.executable, EXAMPLES / "expectile_study.py", *options]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    errors = {
        method: re.findall(rf"{method} +(\S+)", output)
        for method in ("Oracle", "Newton", "Paverage")
    }
    oracle = pytest.approx([float(error) for error in errors.pop("Oracle")], abs=0.002)
    assert all(
        [float(error) for error in method_errors] == oracle for method_errors in errors.values()
    )
    assert (tmp_path / "expectile_study.html").read_text("utf-8").count("<polyline") == 15
