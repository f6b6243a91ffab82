"""The command, as a user runs it."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import psutil
import pytest
import statsmodels.formula.api as smf

from ssglm import cli
from ssglm.cli import demo
from ssglm.client import progress
from support.reference import draw_compound_poisson, get_statsmodels_family

COMMAND = [sys.executable, "-m", "ssglm"]
PARTIES = ["--party", "insurer=a.csv", "--party", "bank=b.parquet", "--id", "policy"]


@pytest.fixture
def joined(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "policy": np.arange(3000) + 900719925474099301,
            "age": rng.integers(18, 90, 3000),
            "exposure": rng.uniform(0.1, 1, 3000),
            "region": rng.choice(["n", "s", "w"], 3000),
            "income": rng.lognormal(10, 0.5, 3000),
        }
    )
    table["claims"] = rng.poisson(table.exposure * np.exp(0.01 * table.age))
    table["cost"] = draw_compound_poisson(rng, np.exp(5 + 0.01 * table.age), 1.5, 20)
    monkeypatch.chdir(tmp_path)
    table.drop(columns=["region", "income"]).to_csv("a.csv", index=False, sep=";", decimal=",")
    table[["policy", "region", "income"]][::-1].to_parquet("b.parquet")
    return table


@pytest.fixture
def run_command(capsys):
    def run_command(*arguments):
        code = cli.main(list(arguments))
        assert not psutil.Process().children()
        return code, *capsys.readouterr()

    return run_command


def test_fit_save_and_predict(joined, run_command):
    formula = "claims ~ age + C(region) + log(income)"
    options = ["--family", "poisson", "--offset", "log(exposure)", "--save", "model", "--json"]
    code, out, _ = run_command("fit", formula, *PARTIES, *options)
    fit = json.loads(out)
    reference = smf.glm(
        formula.replace("log", "np.log"),
        joined,
        offset=np.log(joined.exposure),
        family=get_statsmodels_family("poisson"),
    ).fit()
    assert (code, fit["rows"], fit["converged"], fit["dispersion"]) == (0, 3000, True, 1)
    for term, estimate in reference.params.items():
        name = term.replace("np.", "")
        assert fit["coefficients"][name] == pytest.approx(estimate, abs=1e-3 * reference.bse[term])
        assert fit["std_errors"][name] == pytest.approx(reference.bse[term], rel=1e-3)
        assert fit["relativities"][name] == pytest.approx(np.exp(estimate), rel=1e-4)
    assert fit["deviance"] == pytest.approx(reference.deviance, rel=1e-6)
    assert fit["null_deviance"] == pytest.approx(reference.null_deviance, rel=1e-6)
    assert (
        min(
            fit["iterations"],
            fit["bytes_sent"],
            *map(fit["seconds"].get, ["startup", "align", "fit"]),
        )
        > 0
    )

    code, out, _ = run_command(
        "predict", "model", *PARTIES, "--to", "insurer", "--out", "scores.csv", "--json"
    )
    scores = pd.read_csv("scores.csv")
    assert (code, json.loads(out)["rows"], list(scores)) == (0, 3000, ["policy", "prediction"])
    assert list(scores.policy) == list(joined.policy)
    np.testing.assert_allclose(scores.prediction, reference.mu, rtol=1e-5)

    code, _, err = run_command("predict", "model", *PARTIES, "--to", "insurer", "--out", "a.csv")
    assert (code, err) == (2, "ssglm: error: cannot write a.csv: it is a party's table\n")


def test_sweep_with_a_holdout_a_report_and_progress(joined, run_command, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr("ssglm.client.rpc._POLL_SECONDS", 0.1)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    code, out, err = run_command(
        "sweep",
        "cost ~ age + region",
        *PARTIES,
        "--holdout",
        "0.2",
        "--report",
        "out.html",
        "--json",
    )
    sweep = json.loads(out)
    assert (code, sweep["holdout"]["rows"], len(sweep["holdout"]["bands"])) == (0, 600, 10)
    assert sweep["best_power"] == pytest.approx(1.5, abs=0.03)
    assert {f"{k / 10:g}" for k in range(11, 20)} <= set(sweep["scores"])
    assert "region[T.w]" in (tmp_path / "out.html").read_text()
    assert all(word in err for word in ("fitting power", "iteration", "3,000 rows", "MB sent"))


def test_unconverged_fit_prints_a_warning(joined, run_command):
    options = ["--solver", "sgd", "--irls-steps", "0", "--epochs", "1", "--learning-rate", "0.001"]
    code, out, err = run_command("fit", "claims ~ age", *PARTIES, "--family", "poisson", *options)
    assert code == 0
    assert "NOT converged" in out
    assert "did not converge" in err


@pytest.mark.parametrize(
    ("text", "fragments"),
    [
        (None, ["insurer: there is no file 'a.csv'"]),
        ("policy,claims\n1,0\n2,1\n2,3\n3,1\n", ["insurer: ", "duplicate", "'2'"]),
        ("policy,claims\n1,0\n2,1\n", ["no ID is common to all tables"]),
        ("Polcy,claims\n1,0\n", ["did you mean 'Polcy'"]),
        (
            "policy,claims\n"
            + "".join(f"{900719925474099301 + k},{k if k != 5 else 'n/a?'}\n" for k in range(50)),
            ["'claims'", "n/a?", "row 6"],
        ),
    ],
)
def test_invalid_table_prints_a_one_line_error(joined, run_command, tmp_path, text, fragments):
    path = tmp_path / "a.csv"
    path.unlink() if text is None else path.write_text(text)
    code, out, err = run_command("fit", "claims ~ income", *PARTIES)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert all(word in err for word in fragments)


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["fit", "y ~ x"],
        ["fit", "y ~ x", "--party", "a.csv", "--id", "id"],
        ["fit", "y ~ x", "--party", "a=a.csv", "--id", "id"],
        ["fit", "y ~ x", "--party", "a=a.csv", "--party", "a=b.csv", "--id", "id"],
        ["fit", "y ~ x", "--party", "a=a.csv", "--party", "dealer=b.csv", "--id", "id"],
        ["fit", "y ~ x", *PARTIES, "--family", "normal"],
        ["fit", "y ~ x", *PARTIES, "--report", "no/such/directory/out.html"],
        ["sweep", "y ~ x", *PARTIES, "--powers", "low"],
    ],
)
def test_invalid_arguments_print_a_one_line_error(run_command, arguments):
    code, out, err = run_command(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("ssglm: error: ")


def test_demo_matches_statsmodels(tmp_path):
    process = subprocess.run(
        [*COMMAND, "demo", "--json"], cwd=tmp_path, capture_output=True, check=True
    )
    result = json.loads(process.stdout)
    reference = smf.glm(
        demo.FORMULA, demo.load_table(), family=get_statsmodels_family("poisson")
    ).fit(tol=1e-12)
    for fit in (result, result["plaintext"]):
        assert (
            np.max(np.abs(pd.Series(fit["coefficients"]) - reference.params) / reference.bse) < 1e-3
        )
        np.testing.assert_allclose(list(fit["std_errors"].values()), reference.bse, rtol=1e-3)
        assert fit["deviance"] == pytest.approx(82171.66, abs=0.01)


@pytest.mark.parametrize(
    ("child_index", "signal_number", "code", "message"),
    [
        (1, signal.SIGKILL, 1, "ssglm: error: bank stopped or cannot be reached"),
        (2, signal.SIGKILL, 1, "ssglm: error: dealer stopped or cannot be reached"),
        (None, signal.SIGINT, 130, "ssglm: interrupted"),
        (None, signal.SIGKILL, -9, ""),
    ],
)
def test_all_processes_exit_when_one_is_killed(
    joined, tmp_path, monkeypatch, child_index, signal_number, code, message
):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    long_fit_options = [
        "--solver",
        "sgd",
        "--irls-steps",
        "0",
        "--batch-size",
        "1",
        "--epochs",
        "1000",
    ]
    command = [*COMMAND, "fit", "claims ~ age + income", *PARTIES, *long_fit_options]
    previous_handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A shell's `&` ignores it.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, previous_handler)
        stderr_lines = [process.stderr.readline()]
        while "fitting" not in stderr_lines[-1]:
            assert stderr_lines[-1], stderr_lines
            stderr_lines.append(process.stderr.readline())
        children = sorted(psutil.Process(process.pid).children(), key=lambda child: child.pid)
        assert len(children) == 3
        (process if child_index is None else children[child_index]).send_signal(signal_number)
        remaining_lines = [
            line for line in process.stderr.read().splitlines() if "fitting" not in line
        ]
    assert (process.returncode, "".join(remaining_lines)) == (code, message)
    for _ in range(300):
        if not (alive := [child for child in children if is_alive(child)]):
            break
        time.sleep(0.1)
    assert not alive
    assert not list((tmp_path / "scratch").iterdir())


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
