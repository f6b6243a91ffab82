"""Constraints on field types accept valid input, and errors name the key and its limit."""

import json
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from mpc.errors import InputError
from mpc.models.learners.bags.options import BagOptions
from mpc.models.spec.settings import Settings
from mpc.validation import convert
from parties.config import Config
from parties.storage.model_file import ModelShard
from support.paths import FIXTURES

MEMBER = {"role": "party", "certificate": "a.crt"}
CONFIG = {"name": "a", "key": "/keys/a.key", "members": {"a": MEMBER}}
DATASET = {"path": "a.csv", "columns": "*"}


def test_toml_accepts_relative_paths_and_one_string_for_a_list():
    table = CONFIG | {"datasets": {"t": DATASET | {"missing": "NA", "id": ["u", "v"]}}}
    config = convert(table, Config, directory=Path("/etc"))
    dataset = config.datasets["t"]
    assert (config.key, dataset.path) == (Path("/keys/a.key"), Path("/etc/a.csv"))
    assert (dataset.columns, dataset.missing, dataset.id) == (("*",), ("NA",), ("u", "v"))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"policy": {"jobs": True}}, "policy.jobs must be a whole number from 0 to"),
        ({"policy": {"jobs": 3.0}}, "policy.jobs must be a whole number from 0 to"),
        ({"policy": {"days": 0}}, "policy.days must be a whole number from 1 to"),
        ({"policy": {"holdout": 1}}, "policy.holdout must be true or false, not 1"),
        ({"policy": {"terms": ["x", 1]}}, "policy.terms must be a list of strings"),
        ({"policy": []}, "policy must be a table"),
        ({"timeouts": {"peer_seconds": 3}}, "from 4 to 86,400, not 3"),
        ({"state": "a\0"}, "state must be a path"),
        ({"listen": 7100}, "listen must be text"),
        ({"members": {"b": {"role": "party"}}}, "the key 'members.b.certificate' is missing"),
        ({"members": {"b": MEMBER | {"role": "x"}}}, "members.b.role must be one of"),
        ({"datasets": {"t": DATASET | {"decimal": ";"}}}, "t.decimal must be one of '.', ','"),
        ({"datasets": {"t": DATASET | {"types": {"zip": "x"}}}}, "t.types.zip must be one of"),
        ({"datasets": {"t": DATASET | {"encoding": "x"}}}, "datasets.t: encoding 'x'"),
    ],
)
def test_toml_errors_name_the_key(changes, expected):
    with pytest.raises(InputError, match=re.escape(expected)):
        convert(CONFIG | changes, Config)


@pytest.mark.parametrize("number", [np.int8(3), np.float32(3), np.array(3), 3.0, Fraction(3)])
def test_arguments_accept_any_numeric_type(number):
    options = BagOptions(steps=number, l2=number)
    assert (repr(options.steps), repr(options.l2)) == ("3", "3.0")


def test_seeds_keep_every_bit():
    assert Settings("gamma", seed=np.uint64(2**63 - 1), l2=1e100).seed == 2**63 - 1
    assert not Settings("gamma", seed=None).seed


@pytest.mark.parametrize("value", [np.nan, np.inf, "3", np.str_("3"), [3], -1, 10**400])
def test_invalid_numbers_are_refused(value):
    with pytest.raises(InputError, match="steps must be a whole number from 1 to 10,000, not"):
        BagOptions(steps=value)
    with pytest.raises(InputError, match="l2 must be a number from 0 to 1e"):
        Settings("gamma", l2=value)


@pytest.mark.parametrize(
    "options", [{"model": "mode\n"}, {"model": None}, {"separator": "é"}, {"separator": "-" * 17}]
)
def test_invalid_strings_are_refused(options):
    with pytest.raises(InputError, match=f"{next(iter(options))} must be"):
        BagOptions(**options)


@pytest.mark.parametrize(
    "changes", [{"intercept": "secret"}, {"intercept": np.nan}, {"secret": 1}, {"split": "secret"}]
)
def test_errors_do_not_quote_a_saved_model(changes, tmp_path):
    saved = json.loads((FIXTURES / "model_format_2/north.ssglm.json").read_text())
    (tmp_path / "a.json").write_text(json.dumps(saved | changes))
    with pytest.raises(InputError, match=r"model is damaged, or is not a saved model \(a.json\)$"):
        ModelShard.read_file(tmp_path / "a.json")
