"""A saved model's levels are matched as written, whatever type their text would be given now."""

import json

import pandas as pd
import pytest

from parties.formula.saved import encode_saved, get_saved_categorical, get_saved_levels
from parties.tables import read_table
from ssglm import Federation, InputError
from support.paths import FIXTURES

# The encoding, complete rows and model matrix that the first release made from each case's cells.
CASES = json.loads((FIXTURES / "released_text_encodings.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_released_encoding_gives_the_same_matrix(tmp_path, name):
    case = CASES[name]
    path, cells, state = tmp_path / f"table.{case['format']}", case["cells"], case["state"]
    if case["format"] == "csv":
        path.write_text("id,x\n" + "".join(f"{index},{cell}\n" for index, cell in enumerate(cells)))
    else:
        pd.DataFrame({"id": range(len(cells)), "x": cells}).to_parquet(path)
    table = read_table(path, "id")
    frame = table.read_frame(
        ["x"], None, get_saved_categorical(state), get_saved_levels(state)
    ).dropna()
    assert frame.index.tolist() == case["rows"]
    assert encode_saved(state, frame).tolist() == case["matrix"]


def test_codes_are_scored_as_written_through_real_processes(tmp_path):
    codes = ["0117", "117"] * 20
    labels = pd.DataFrame({"id": range(40), "y": [1.0, 4.0, 2.0, 6.0] * 10})
    pd.DataFrame({"id": range(40), "code": codes, "z": None}).to_csv(
        tmp_path / "b.csv", index=False
    )
    with Federation.local({"a": labels, "b": tmp_path / "b.csv"}, id="id") as federation:
        federation.fit("y ~ C(code)", family="gaussian", save=tmp_path / "model")
        with pytest.raises(InputError, match="column 'z' has no values"):
            federation.fit("y ~ z", family="gaussian")
    (tmp_path / "b.csv").write_text("id,code\n0,0117\n")
    with Federation.local({"a": labels[:1], "b": tmp_path / "b.csv"}, id="id") as federation:
        federation.predict(tmp_path / "model", to="a", out=tmp_path / "scores.parquet")
    assert pd.read_parquet(tmp_path / "scores.parquet").iloc[0, 1] == pytest.approx(1.5, abs=1e-4)
