"""Parsing of formatted numbers, dates, missing values and codes, and the read options."""

import csv
import gzip
import io
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from mpc.errors import InputError
from parties.read_options import ReadOptions
from parties.tables import read_table
from ssglm import Federation

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def read_file(tmp_path):
    def read_file(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, "id", options=ReadOptions(**options))

    return read_file


@pytest.fixture(params=[",", ";", "\t", "parquet"])
def read_column(request, read_file):
    """Reads cells as column x of each kind of file."""

    def read_column(cells, categorical=False, **options):
        content = format_table(cells, request.param)
        name = "table.parquet" if request.param == "parquet" else "table.csv"
        return get_values(read_file(content, name, **options), categorical)

    return read_column


def format_table(cells, delimiter=",", quoting=csv.QUOTE_MINIMAL, **other_columns):
    frame = pd.DataFrame({"id": range(1000, 1000 + len(cells)), "x": cells, **other_columns})
    if delimiter == "parquet":
        frame.to_parquet(buffer := io.BytesIO())
        return buffer.getvalue()
    return frame.to_csv(index=False, sep=delimiter, quoting=quoting)


def get_values(table, categorical=False):
    # The last column has the local times of a column with UTC offsets.
    values = table.read_frame(["x"], categorical=["x"] * categorical).iloc[:, -1]
    return [None if pd.isna(value) else value for value in values]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "7", "2,897"], [1234.5, 7, 2897]),
        (["1.234,5", "7", "2.897"], [1234.5, 7, 2897]),
        (["1.234.567", "2.897"], [1234567, 2897]),
        (["12,34,567.5", "1,00,000"], [1234567.5, 100000]),
        (["1'234", "2\u2019897.25"], [1234, 2897.25]),
        (["1 234,567", "2\u00a0897", "3\u202f000", "4\u2009000"], [1234.567, 2897, 3000, 4000]),
        (["0,125", "2,897", "1,5E+03"], [0.125, 2.897, 1500]),
        (["5%", "-0.27 %", "0", "(7%)"], [0.05, -0.0027, 0, -0.07]),
        (["$5", "-$6.50", "$-7", "($1,200.00)", "$ (8)", "0"], [5, -6.5, -7, -1200, -8, 0]),
        (["5,50 €", "1.200,00€", "€3"], [5.5, 1200, 3]),
        (["450.00 CHF", "CHF 1'000", "CHF-2"], [450, 1000, -2]),
        (["Rs.450", "Rs. 1,20,000"], [450, 120000]),
        (["R$ 4,50", "R$ 7"], [4.5, 7]),
        (["12.5-", "\u22123", "+4", "\uff11\uff12"], [-12.5, -3, 4, 12]),
        ([".", ".A", "._", ".z", "1.5", "N/A"], [None, None, None, None, 1.5, None]),
    ],
)
def test_formatted_numbers_are_parsed(read_column, cells, expected):
    assert read_column(cells) == expected


@pytest.mark.parametrize(
    ("thousands", "decimal"), [(",", "."), (".", ","), ("'", "."), ("\u00a0", ","), ("", ",")]
)
def test_random_amounts_round_trip(read_column, thousands, decimal):
    random = np.random.default_rng(0)
    amounts = np.round(random.normal(size=50) * 10.0 ** random.integers(0, 10, 50), 2).tolist()
    separators = str.maketrans({",": thousands, ".": decimal})
    for template in ("{}", "{} EUR", "£{}"):
        cells = [template.format(f"{amount:,.2f}".translate(separators)) for amount in amounts]
        assert read_column(cells * 3) == amounts * 3


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["$5", "€6"], "different currency"),
        (["5 USD", "6 CHF"], "different currency"),
        (["5%", "6"], "different currency or unit"),
        (["5 kg", "7 kg", "5 kg"], "not plain numbers"),
        (["1.5km", "2.5mi"], "not plain numbers"),
        (["36 months", "60 months"], "not plain numbers"),
        (["<5", "6", "7"], "not plain numbers"),
        (["10:30", "11:45"], "not plain numbers"),
        (["--5", "3"], "not plain numbers"),
        ([f"about {k}.5" for k in range(30)], "not plain numbers"),
        (["1,5", "2.5"], "decimal and thousands marks"),
        (["1,23,4", "2"], "decimal and thousands marks"),
        (["450", *(f"{k},897" for k in range(1, 20))], "`thousands`"),
        (["450", *(f"{k}.897" for k in range(1, 20))], "`thousands`"),
        (["01/02/2024", "03/04/2024"], "day or the month.*`date_format`"),
        (["19/05/24", "20/06/23"], "day or the year.*`date_format`"),
        (["13/02/2024", "02/13/2024"], "impossible date"),
        (["31FEB2024"], "impossible date"),
        (["2024-03-01 25:00"], "impossible date"),
        (["1-Mar-55"], "century"),
        (["2024-03", "2024-04"], "`date_format`"),
        (["Mar-24", "Apr-24"], "`date_format`"),
        (["1 März 2024", "2 Mai 2024"], "`date_format`"),
    ],
)
def test_ambiguous_text_is_an_error_unless_categorical(read_column, cells, message):
    with pytest.raises(InputError, match=f"column 'x' .*{message}"):
        read_column(cells)
    assert len(set(read_column(cells, categorical=True))) == len(set(cells))


@pytest.mark.parametrize(
    "cells",
    [
        ["18-25", "26-35", "65+"],
        ["1st", "2nd", "4th", "5th"],
        ["1 low", "2 medium", "3 high"],
        ["2WD", "4WD"],
        ["<30", ">=30"],
        ["1a", "2a", "1b", "2b"],
        ["March", "May"],
        ["E11.9", "I25.1"],
        [f"Zone {k}" for k in range(30)],
        [f"R{k}" for k in range(30)],
    ],
)
def test_labels_with_digits_are_categories(read_column, cells):
    assert read_column(cells) == cells


def test_number_format_is_inferred_per_column(read_file):
    cells = ["2.897", "1.234"]
    assert get_values(read_file(format_table(cells))) == [2.897, 1.234]
    assert get_values(read_file(format_table(["2,897"], ";"))) == [2.897]
    for delimiter, other in [("\t", "0,3"), (",", "0,3"), (";", "0.3"), (";", "0,3")]:
        content = format_table(cells, delimiter, rate=other)
        with pytest.raises(InputError, match="decimals or thousands"):
            get_values(read_file(content))
        assert get_values(read_file(content, thousands=".")) == [2897, 1234]
        assert get_values(read_file(content, decimal=",")) == [2897, 1234]
        assert get_values(read_file(content, decimal=".")) == [2.897, 1.234]
        assert get_values(read_file(content, thousands="")) == [2.897, 1.234]


@pytest.mark.parametrize(
    "date_format",
    [
        *("%d/%m/%Y", "%-m/%-d/%Y", "%d.%m.%Y", "%d-%m-%y", "%m/%d/%y", "%Y/%m/%d", "%Y.%m.%d"),
        *("%d%b%Y", "%d%b%y", "%-d-%b-%y", "%B %-d, %Y", "%-d %B %Y", "%a, %d %b %Y", "%Y-%b-%d"),
        *("%d%b%Y:%H:%M:%S", "%-m/%-d/%Y %-I:%M:%S %p", "%d.%m.%Y, %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ"),
        *("%Y-%m-%d %H:%M:%S+05:30", "%Y-%m-%dT%H:%M:%S.000000000-0400", "%Y-%m-%d %H:%M:%S UTC"),
    ],
)
def test_random_dates_round_trip(read_column, date_format):
    unit = 1 if "%S" in date_format else 86400
    steps = np.random.default_rng(1).integers(0, 10**9 // unit, 80).tolist()
    times = [datetime(1990, 1, 1) + timedelta(seconds=step * unit) for step in steps]
    cells = [time.strftime(date_format) for time in times]
    assert read_column([*cells, "", "."]) == [*times, None, None]
    assert read_column([cell.upper() for cell in cells] * 3) == times * 3


@pytest.mark.parametrize(
    ("cell", "date_format", "expected"),
    [
        ("01/02/2024", "%d/%m/%Y", "2024-02-01"),
        ("01/02/2024", "%m/%d/%Y", "2024-01-02"),
        ("01/02/2024 12:30 AM", "%d/%m/%Y", "2024-02-01 00:30"),
        ("2024-02-01", "%m/%d/%Y", "2024-02-01"),
        ("24/02/01", "%y/%m/%d", "2024-02-01"),
        ("20240201", "%Y%m%d", "2024-02-01"),
        ("2024-02", "%Y-%m", "2024-02-01"),
        ("01.02.2024", None, "2024-02-01"),
    ],
)
def test_date_format_resolves_ambiguous_dates(read_column, cell, date_format, expected):
    assert read_column([cell], date_format=date_format) == [pd.Timestamp(expected)]


def test_date_format_skips_numbers_and_is_enforced(read_column):
    assert read_column(["202411", "7"], date_format="%Y%m%d") == [202411, 7]
    with pytest.raises(InputError, match="impossible date"):
        read_column(["01/13/2024"], date_format="%d/%m/%Y")
    with pytest.raises(InputError, match="strptime codes"):
        ReadOptions(date_format="%Q")


def test_quoted_na_in_a_text_column_is_a_level(read_file):
    table = read_file('"id","x","n"\nNA,"NA","NA"\n"b",NA,2\n"c","Asia",NA\n"d",.,""\n')
    assert get_values(table) == ["NA", None, "Asia", None]
    assert table.read_frame(["n"])["n"].isna().tolist() == [True, False, True, True]
    assert table.read_text("x").tolist() == ["NA", "NA", "Asia", "."]
    assert read_file('id,x\n"NA",1\n').get_id_keys() == read_file("id,x\nNA,1\n").get_id_keys()


def test_na_in_a_file_that_quotes_every_field(read_file):
    def read_quoted(cells, other_columns, **options):
        return get_values(
            read_file(format_table(cells, ",", csv.QUOTE_ALL, n=other_columns), **options)
        )

    assert read_quoted(["EU", "NA"], [1, 2]) == ["EU", "NA"]
    assert read_quoted(["Asia", "NA"], ["NA", 2]) == ["Asia", None]
    with pytest.raises(InputError, match=r"quotes every field.*`missing`"):
        read_quoted(["Asia", "NA"], [1, 2])
    assert read_quoted(["Asia", "NA"], [1, 2], missing=("NA",)) == ["Asia", None]
    assert read_quoted(["Asia", "NA"], [1, 2], missing=("",)) == ["Asia", "NA"]


def test_missing_option_replaces_default_markers(read_column):
    assert read_column(["EU", "NA", "?", ""], missing=("?",)) == ["EU", "NA", None, None]
    assert read_column(["1.5", "-99", "-99.0", "?"], missing=("-99", "?")) == [1.5, *[None] * 3]
    assert read_column([1, -99], missing=("-99",)) == [1, None]


def test_codes_that_differ_by_leading_zeros_stay_distinct(read_file):
    def read_codes(cells):
        return get_values(read_file(format_table(cells)), categorical=True)

    assert read_codes(["0117", "117", "."]) == ["0117", "117", None]
    assert read_codes(["1E2", "100"]) == ["1E2", "100"]
    assert read_codes(["01", "02", "."]) == [1, 2, None]
    assert read_codes(["1", "1.0"]) == [1, 1]


@pytest.mark.parametrize(
    ("cells", "column_type", "expected"),
    [
        (["007", "1.50", ""], "text", ["007", "1.50", None]),
        ([7, 10], "text", ["7", "10"]),
        (["007", "8"], "number", [7, 8]),
        (pd.Categorical(["7", "8"]), "number", [7, 8]),
        ([20240301], "date", [datetime(2024, 3, 1)]),
        (["Y", "no", "TRUE", "0", "NA"], "boolean", [True, False, True, False, None]),
    ],
)
def test_explicit_type_is_applied(read_column, cells, column_type, expected):
    assert read_column(cells, types={"X": column_type}) == expected


def test_explicit_type_is_enforced(read_column):
    for column_type in ("number", "date", "boolean"):
        with pytest.raises(InputError, match="column 'x' has 1 value"):
            read_column(["word"], types={"x": column_type})
    with pytest.raises(InputError, match="no column 'xx'; did you mean 'x'"):
        read_column(["1"], types={"xx": "text"})


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "mac-roman"])
def test_explicit_encoding_is_applied(read_file, encoding):
    content = format_table(["Zürich", "Genève"]).encode(encoding)
    for name, data in [("a.csv", content), ("a.csv.gz", gzip.compress(content))]:
        assert get_values(read_file(data, name, encoding=encoding)) == ["Zürich", "Genève"]
        for wrong_encoding in (None, "ascii"):
            with pytest.raises(InputError, match="`encoding`"):
                read_file(data, name, encoding=wrong_encoding)


def test_spaces_before_a_quote_are_padding(read_file):
    table = read_file('id, "x"\n1, "North"\n2,  "a, ""b"", c" \n "3", "NA"\n4, 5" disk\n')
    assert get_values(table) == ["North", 'a, "b", c', "NA", '5" disk']


def test_units_row_is_reported(read_file):
    with pytest.raises(InputError, match="row of units"):
        read_file("id,x,g\n,kg,\n1,2.5,a\n2,3,b\n")
    with pytest.raises(InputError, match="row of units"):
        read_file("id,x\n,kg\n1.0,2.5\n2.0,3\n")
    with pytest.raises(InputError, match="row of units"):
        get_values(read_file("id,x\n-,kg\n1,2.5\n2,3\n"))


def test_oversized_cell_error_names_the_limit(read_file):
    with pytest.raises(InputError, match="limit of 4 MB"):
        read_file(f"id,x\n1,a\n2,{'b' * 13_000_000}\n3,c\n")


def test_empty_column_is_reported(read_file):
    table = read_file("id,x,z\n1,,\n2,NA,3\n")
    frame = table.read_frame(["x", "z"], np.array([0]))
    table.reject_empty_columns(frame, ["z"])
    with pytest.raises(InputError, match="column 'x' has no values"):
        table.reject_empty_columns(frame, ["z", "x"])


def test_read_options_are_passed_to_the_parties(tmp_path):
    random = np.random.default_rng(2)
    km, days, y = random.integers(1, 9000, 40), random.integers(0, 12, 40), random.normal(size=40)
    content = format_table(
        [f"{value:,} €".replace(",", ".") for value in km],
        ";",
        start=[f"{day + 1:02}/01/1970" for day in days],
    )
    (tmp_path / "b.csv").write_bytes(content.encode("cp1252"))
    parties = {"a": pd.DataFrame({"id": range(1000, 1040), "y": y}), "b": tmp_path / "b.csv"}
    settings = {"encoding": {"b": "cp1252"}, "thousands": ".", "date_format": "%d/%m/%Y"}
    with Federation.local(parties, id="id", **settings) as federation:
        fit = federation.fit("y ~ x + start", family="gaussian")
    expected = np.linalg.lstsq(np.column_stack([np.ones(40), km, days]), y)[0]
    np.testing.assert_allclose(list(fit.coefficients.values()), expected, rtol=1e-4)


def test_few_distinct_digit_strings_need_a_type(read_file):
    content = format_table(["1", "2", "3", "2"], "parquet")
    with pytest.raises(InputError, match=r"codes or numbers.*C\(\).*--type"):
        get_values(read_file(content, "a.parquet"))
    assert get_values(read_file(content, "a.parquet"), categorical=True) == ["1", "2", "3", "2"]
    assert get_values(read_file(content, "a.parquet", types={"x": "number"})) == [1, 2, 3, 2]
