"""Tables as people save them, and MLTable files."""

import sys
import types

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from runyard_tables import TableError, read_table

CLEAN = "city,price,count,day\nZürich,1234.5,12000,2024-01-15\nKöln,0.25,3,2024-02-03\n"
GERMAN = "city;price;count;day\nZürich;1.234,5;12.000;15.01.2024\nKöln;0,25;3;03.02.2024\n"


def folder_with(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder)


def mltable(folder, transformations, files, paths="[pattern: '**/*.csv']"):
    return read_table(folder_with(folder, {"MLTable": f"paths: {paths}\ntransformations: {transformations}", **files}))


SAVED = {
    "german": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("12000", '"12,000"'),
    "spaced thousands": GERMAN.replace("1.234", "1\u00a0234").replace("12.000", "12 000"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without mark": CLEAN.encode("utf-16-be"),
    "cp1252": GERMAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "sep line": "sep=;\r\n" + GERMAN,
    "empty rows": ";;;\n" + GERMAN.replace("\nK", "\n;;;\n\nK") + ";;;\n",
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "delimiter after rows": CLEAN.replace("5\n", "5,\n").replace("3\n", "3,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "repeated header": CLEAN.replace("\nK", "\ncity,price,count,day\nK"),
    "month names": CLEAN.replace("2024-01-15", "15-Jan-2024").replace("2024-02-03", '"February 3, 2024"'),
    "american dates": CLEAN.replace("2024-01-15", "1/15/2024").replace("2024-02-03", "2/3/2024"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_table_reads_like_the_clean_one(tmp_path, form):
    table = mltable(tmp_path, "[read_delimited: {delimiter: ',', encoding: ascii}]", {"a.csv": SAVED[form]})
    assert table.to_dict("list") == {
        "city": ["Zürich", "Köln"],
        "price": [1234.5, 0.25],
        "count": [12000, 3],
        "day": [pd.Timestamp("2024-01-15"), pd.Timestamp("2024-02-03")],
    }
    assert [dtype.kind for dtype in table.dtypes] == ["O", "f", "i", "M"]
    assert_frame_equal(table, read_table(str(tmp_path / "a.csv")))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n\n3,4,5\n6,7\n", "Line 4 .* has 3 fields"),
        ("a,b\n1,2\n3\n", "Line 3 .* has 1 fields"),
        ("a,b\n1,5,\n3,4\n", "Line 2 .* has 3 fields"),
        ('a,b\n1,"x\n3,4\n', "Line 2 .* quote"),
        ("Sales\na;b\n1;2\n3;4\n", "title"),
        ("Sales,,\na,b,c\n1,2,3\n", "title"),
        ("a,b, a\n1,2,3\n", "`a` 2 times"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "instead of a header"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "a sum"),
        ("a;b\nx;1.234\n", "`1.234` in the column `b`"),
        ('a,b\nx,"1,234"\n', "`1,234` in the column `b`"),
        ("a;b\nx;1,5\ny;2.5\n", "both `1,5` and `2.5`"),
        (" \n", "is empty"),
        (b"PK\x03\x04\x14\0", "xlsx"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("a,b\nМосква,1\n".encode("cp1251"), "Line 2 .* UTF-8"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(TableError, match=message):
        read_table(folder_with(tmp_path, {"a.csv": content}))


def test_values_keep_their_meaning(tmp_path, capsys):
    rows = (
        "country,n,id,day,ok,x\nNA,1,9007199254740993,01/02/2024,TRUE,1.234\n"
        ",N/A,,03/04/2024,false,2.345\nDE,2,1,,true,1\n"
    )
    table = read_table(folder_with(tmp_path, {"a.csv": rows}))
    assert table.astype(object).where(table.notna(), "gap").to_dict("list") == {
        "country": ["NA", "gap", "DE"],
        "n": [1, "gap", 2],
        "id": [9007199254740993, "gap", 1],
        "day": ["01/02/2024", "03/04/2024", "gap"],
        "ok": [True, False, True],
        "x": [1.234, 2.345, 1],
    }
    assert "the day or the month" in capsys.readouterr().err


def test_transformations_apply_in_order(tmp_path):
    steps = """
    - read_delimited: {empty_as_string: true}
    - skip: 1
    - take: 2
    - drop_columns: junk
    - convert_column_types:
      - {columns: [zip], column_type: string}
      - {columns: n, column_type: float}
      - {columns: m, column_type: int}
      - {columns: day, column_type: {datetime: {formats: ['%d/%m/%Y']}}}
      - {columns: ok, column_type: {boolean: {true_values: [ja], false_values: [nein]}}}
    - keep_columns: [zip, n, m, day, ok, note]
    """
    rows = (
        'zip,n,m,day,ok,note,junk,other\nx,x,x,x,x,x,x,x\n007,1,1.0,01/02/2024,ja,,"1,234",1\n'
        "010,2,2,02/02/2024,nein,b,1,1\ny,y,y,y,y,y,y,y\n"
    )
    table = mltable(tmp_path, steps, {"a.csv": rows})
    assert table.to_dict("list") == {
        "zip": ["007", "010"],
        "n": [1, 2],
        "m": [1, 2],
        "day": [pd.Timestamp("2024-02-01"), pd.Timestamp("2024-02-02")],
        "ok": [True, False],
        "note": ["", "b"],
    }
    assert [dtype.kind for dtype in table.dtypes] == list("OfiMbO")


@pytest.mark.parametrize(
    ("header", "second", "expected"),
    [
        ("all_files_same_headers", "b,a\n4,3\n", "a,b\n1,2\n3,4\n"),
        ("all_files_same_headers", "a,b\n", "a,b\n1,2\n"),
        ("from_first_file", "3,4\n", "a,b\n1,2\n3,4\n"),
        ("all_files_different_headers", "a,c\n3,x\n", "a,b,c\n1,2.0,\n3,,x\n"),
        ("no_header", "3,4\n", "Column1,Column2\na,b\n1,2\n3,4\n"),
    ],
)
def test_header_modes(tmp_path, header, second, expected):
    table = mltable(tmp_path, f"[read_delimited: {{header: {header}}}]", {"1.csv": "a,b\n1,2\n", "2.csv": second})
    assert table.to_csv(index=False) == expected


def test_columns_come_from_paths(tmp_path):
    steps = """
    - read_delimited: {include_path_column: true}
    - extract_columns_from_partition_format: {partition_format: '{shop}/{month:yyyy/MM}/{name}.csv'}
    """
    table = mltable(tmp_path, steps, {"07/2024/03/x.y.csv": "n\n1\n"})
    path = str(tmp_path / "07/2024/03/x.y.csv")
    assert table.to_dict("records") == [
        {"n": 1, "Path": path, "shop": "07", "month": pd.Timestamp("2024-03-01"), "name": "x.y"}
    ]


def test_parquet_and_json_lines(tmp_path):
    (tmp_path / "p/year=2024").mkdir(parents=True)
    pd.DataFrame({"a": [1, 2], "b": ["007", "x"]}).to_parquet(tmp_path / "p/year=2024/0.parquet")
    folder = folder_with(tmp_path / "p", {"_SUCCESS": "", "._0.parquet": "x"})
    assert read_table(folder).to_dict("list") == {"a": [1, 2], "b": ["007", "x"], "year": [2024, 2024]}
    steps = "[read_parquet, convert_column_types: [{columns: a, column_type: string}]]"
    assert list(mltable(tmp_path / "p", steps, {}, "[folder: .]")["a"]) == ["1", "2"]
    lines = {"a.jsonl": '{"a": 1}\n\noops\n{"a": 2}\n'}
    assert list(mltable(tmp_path, "[read_json_lines: {invalid_lines: drop}]", lines, "[file: a.jsonl]")["a"]) == [1, 2]
    with pytest.raises(TableError, match="Line 3"):
        read_table(str(tmp_path / "a.jsonl"))


@pytest.mark.parametrize(
    ("paths", "steps", "message"),
    [
        ("[file: a.csv]", "[read_delimited, filter: x]", "`filter`.*add `mltable`"),
        ("[file: a.csv]", "[read_delimited: {delimeter: ;}]", "`delimeter`"),
        ("[file: 'wasbs://data.invalid/a.csv']", "[read_delimited]", "remote path"),
        ("[file: A.csv]", "[read_delimited]", "matches no file.*a.csv"),
        ("[file: a.csv]", "[read_delimited, drop_columns: c]", "`c`.*one of: a, b"),
        ("[file: a.csv]", "[read_delimited, convert_column_types: [{columns: a, column_type: int}]]", "`x`"),
        ("[file: a.csv]", "[read_delimited, convert_column_types: [{columns: b, column_type: int}]]", "`1.5`"),
        ("[folder: .]", "[read_delimited]", "same columns"),
        ("[file: a.csv]", "[read_parquet]", "not parquet"),
        ("[file: a.csv", "[]", "not valid YAML"),
    ],
)
def test_a_wrong_mltable_is_refused_with_its_cause(tmp_path, monkeypatch, paths, steps, message):
    monkeypatch.setitem(sys.modules, "mltable", None)
    with pytest.raises(TableError, match=message):
        mltable(tmp_path, steps, {"a.csv": "a,b\nx,1.5\n", "b.csv": "c\n1\n"}, paths)


def test_the_mltable_package_reads_what_this_reader_cannot(tmp_path, monkeypatch):
    loaded = types.SimpleNamespace(to_pandas_dataframe=lambda: "their table")
    monkeypatch.setitem(sys.modules, "mltable", types.SimpleNamespace(load={str(tmp_path): loaded}.get))
    assert mltable(tmp_path, "[read_delta_lake]", {}) == "their table"


@pytest.mark.parametrize(("module", "package"), [("yaml", "pyyaml"), ("pandas", "pandas")])
def test_a_missing_package_is_named(tmp_path, monkeypatch, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(TableError, match=f"Add `{package}`"):
        mltable(tmp_path, "[read_delimited]", {"a.csv": CLEAN})
