"""Tables as people save them, and MLTable files."""

import csv
import io
import random
import sys
import types

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal
from runyard_tables import TableError, read_table
from runyard_tables.records import Dialect, read_records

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
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "sep line": "sep=;\r\n" + GERMAN,
    "empty rows": ";;;\n" + GERMAN.replace("\nK", "\n;;;\n\nK") + ";;;\n",
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "delimiter after rows": CLEAN.replace("5\n", "5,\n").replace("3\n", "3,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "month names": CLEAN.replace("2024-01-15", "15-Jan-2024").replace("2024-02-03", "3-Feb-2024"),
    "short years": CLEAN.replace("2024-01-15", "15/01/24").replace("2024-02-03", "03/02/24"),
    "some times": CLEAN.replace("2024-01-15", "1/15/2024 12:00 AM").replace("2024-02-03", "2/3/2024"),
    "offsets": CLEAN.replace("2024-01-15", "2024-01-15T02:00:00+02:00").replace("2024-02-03", "2024-02-03T00:00Z"),
    "american dates": CLEAN.replace("2024-01-15", "1/15/2024").replace("2024-02-03", "2/3/2024"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_table_reads_like_the_clean_one(tmp_path, form):
    table = read_table(folder_with(tmp_path, {"a.csv": SAVED[form]}))
    assert table.to_dict("list") == {
        "city": ["Zürich", "Köln"],
        "price": [1234.5, 0.25],
        "count": [12000, 3],
        "day": [pd.Timestamp("2024-01-15"), pd.Timestamp("2024-02-03")],
    }
    assert [dtype.kind for dtype in table.dtypes] == ["O", "f", "i", "M"]
    if form != "spaces":
        assert_frame_equal(table, mltable(tmp_path, "[read_delimited]", {}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n\n3,4,5\n6,7\n", "Line 4 .* has 3 fields"),
        ("a,b\n1,2\n3\n", "Line 3 .* has 1 fields"),
        ("a,b\n1,5,\n3,4\n", "Line 3 .* has 2 fields, but line 2 has 3"),
        ('a,b\n1,"x\ny\n3,4\n', "Line 2 .* quote"),
        ('a,b\n1,"x\n2,y\n3,z"\n', "quote in line 2 .* `support_multi_line`"),
        ("a,b;c\n1,2;3\n", "separated by ',' or by ';'"),
        ("a,b\n1,2\na,b\n3,4\n", "Line 3 .* repeats the header"),
        ("\ufeffa,b\nx,y\n\ufeffa,b\nz,w\n", "Line 3 .* repeats the header"),
        ('a,b\n1,"x\ny" z\n', "Line 2 .* quote"),
        ("a,b\n,kg\nx,2\ny,4\n", "Line 2 .* `kg` above numbers"),
        ("63,1,145\n37,1,130\n", "instead of a header"),
        ("ann,30\nbob,41\n", "instead of a header"),
        ("a,b\nx,01/02/2024\n", "`01/02/2024` .* the day or the month"),
        ("a,b\nx,1/25/55\n", "`1/25/55` .* century"),
        ('a,b\nx,"3,10"\ny,"4,2"\n', "`3,10` .* a label or a number"),
        ("a;b\nx;3,10\ny;3,1\n", "`3,10` .* a label or a number"),
        ("a,b\nx,$12\ny,$3\n", "looks like numbers, but holds `.12`"),
        ("a,b\nx,1.5 kg\ny,3 kg\n", "`1.5 kg`"),
        ("a,b\nx,4\ny,\uff11\uff0e\uff15\n", "looks like numbers"),
        ("a,b\nx,4\ny,(3)\n", "looks like numbers"),
        ("Sales\na;b\n1;2\n3;4\n", "title"),
        ("Sales,,\na,b,c\n1,2,3\n", "title"),
        ("a,b, a\n1,2,3\n", "`a` 2 times"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "instead of a header"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "Line 4 .* totals"),
        ("a;b\nx;1.234\n", "`1.234` in the column `b`"),
        ('a,b\nx,"1,234"\n', "`1,234` in the column `b`"),
        ("a;b\nx;1,5\ny;2.5\n", "both decimal points and commas"),
        (" \n", "is empty"),
        (b"PK\x03\x04\x14\0", "xlsx"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (CLEAN.encode("cp1252"), "not in the encoding utf8 .* give its `encoding`"),
        (CLEAN.encode("utf-16"), "not in the encoding utf8 .* give its `encoding`"),
        ("a,b\n1,2\n".encode("utf-16-le"), "NUL bytes.* give its `encoding`"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(TableError, match=message):
        read_table(folder_with(tmp_path, {"a.csv": content}))


def cells(table):
    return table.astype(object).where(table.notna(), "gap").to_dict("list")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a\n007\n7\n01234\n", {"a": ["007", "7", "01234"]}),
        ("a\n007\n7\n1.5\n", {"a": ["007", "7", "1.5"]}),
        ("a\n09.5\n9.5\n", {"a": [9.5, 9.5]}),
        ('a,b\n"3,10",1\n"3,1",2\n', {"a": ["3,10", "3,1"], "b": [1, 2]}),
        ("a\tb\n3,10\t1\n3,1\t2\n27\t3\n", {"a": ["3,10", "3,1", "27"], "b": [1, 2, 3]}),
        ("a,b\nNA,1\n,N/A\nDE,2\n", {"a": ["NA", "gap", "DE"], "b": [1, "gap", 2]}),
        ("a,b\n9007199254740993,TRUE\n,false\n", {"a": [9007199254740993, "gap"], "b": [True, False]}),
        ("a\n12345678901234567890\n1\n", {"a": ["12345678901234567890", "1"]}),
        ("a\n1.234\n2.345\n", {"a": [1.234, 2.345]}),
        ("a;b\n1.234;0.5\n", {"a": [1.234], "b": [0.5]}),
        ("a,b\n8 GB,1.2.10\n16 GB,1.3.0\n", {"a": ["8 GB", "16 GB"], "b": ["1.2.10", "1.3.0"]}),
        ("a\n2024-01-01\n0000-00-00\n", {"a": ["2024-01-01", "0000-00-00"]}),
        ('a\nx\n""\ny\n', {"a": ["x", "gap", "y"]}),
        ("word\nword\nsum\n", {"word": ["word", "sum"]}),
        ("name,2023,2024\nx,1,2\n", {"name": ["x"], "2023": [1], "2024": [2]}),
        (",0,1\n0,5,6\n", {"Column1": [0], "0": [5], "1": [6]}),
        ('a, b\n x , "  y, z "\n', {"a": ["x"], "b": ["  y, z "]}),
        ('a,b\n"Big" apple,"5" x 7\n"p,q" r,""\n', {"a": ['"Big" apple', '"p,q" r'], "b": ['"5" x 7', "gap"]}),
        ('a,b,c\n" x " ," y ", y \n', {"a": [" x "], "b": [" y "], "c": ["y"]}),
        ('a,b,c\n x ,"y\nz" ,"\n""w"""\n', {"a": ["x"], "b": ["y\nz"], "c": ['\n"w"']}),
        ("a,b\n+4912345,+33 612 345 678\n4912345,\n", {"a": ["+4912345", "4912345"], "b": ["+33 612 345 678", "gap"]}),
        ("a,b\n+1500000,+1200000\n+12,-3000000\n", {"a": [1500000, 12], "b": [1200000, -3000000]}),
        ('a,b\r\n1,"x\r\n\r\n""y"""\r\n2,z\r\n', {"a": [1, 2], "b": ['x\n\n"y"', "z"]}),
        ('a\tb\n"x\t1\ny\t2\n27" z\t3\n', {"a": ['"x', "y", '27" z'], "b": [1, 2, 3]}),
    ],
)
def test_values_keep_their_meaning(tmp_path, content, expected):
    assert cells(read_table(folder_with(tmp_path, {"a.csv": content}))) == expected


@pytest.mark.parametrize(
    ("options", "content", "expected"),
    [
        ("header: all_files_same_headers", "a,b\n007,1\n7,2\n", {"a": ["007", "7"], "b": [1, 2]}),
        ("header: all_files_same_headers", "1.5,2.5\n3,4\n", {"1.5": [3], "2.5": [4]}),
        ("", "a,b\nx,y\na,b\n", {"a": ["x", "a"], "b": ["y", "b"]}),
        ("", "a,b\nx,1\ny,2\nTotal,3\n", {"a": ["x", "y", "Total"], "b": [1, 2, 3]}),
        ("", 'a,b,c\n"1,2",01/02/2024,$3\n', {"a": ["1,2"], "b": ["01/02/2024"], "c": ["$3"]}),
        ("", "a,b\n  x , 1\n", {"a": ["  x "], "b": [1]}),
        ("", 'a,b\n1,"x\n2,y"\n', {"a": [1, 2], "b": ['"x', 'y"']}),
        ("", 'a,b\n"Big" apple,"x" \n', {"a": ['"Big" apple'], "b": ["x "]}),
        ("", 'a,b\n1,"x\ny"\n', {"a": [1], "b": ["x\ny"]}),
        ("support_multi_line: true", 'a,b\n1,"x\n2,y"\n', {"a": [1], "b": ["x\n2,y"]}),
        ("support_multi_line: false", 'a,b,c\n"p,q","r,1\n', {"a": ["p,q"], "b": ['"r'], "c": [1]}),
        ("delimiter: '\\t'", "a\nyes, do\nno, don't\n", {"a": ["yes, do", "no, don't"]}),
        ("delimiter: ' '", "a b c\n1  x\n", {"a": [1], "b": ["gap"], "c": ["x"]}),
        ("encoding: ascii", "a\nKöln\n", {"a": ["Köln"]}),
        ("encoding: windows1252", "a\nKöln €\n".encode("cp1252"), {"a": ["Köln €"]}),
        ("encoding: iso88591", "a\nÃ¶\n".encode("latin-1"), {"a": ["Ã¶"]}),
        ("encoding: utf16", "a\nKöln\n".encode("utf-16"), {"a": ["Köln"]}),
        ("encoding: utf-16-le", "\ufeffa\nKöln\n".encode("utf-16-le"), {"a": ["Köln"]}),
        ("infer_column_types: false", "a,b\n1,\n", {"a": ["1"], "b": ["gap"]}),
        (
            "infer_column_types: {column_type_overrides: [{columns: a, column_type: string}]}",
            "a,b\n3.10,3.10\n",
            {"a": ["3.10"], "b": [3.1]},
        ),
    ],
)
def test_what_an_mltable_declares_decides(tmp_path, options, content, expected):
    assert cells(mltable(tmp_path, f"[read_delimited: {{{options}}}]", {"a.csv": content})) == expected


@pytest.mark.parametrize(
    ("options", "files", "message"),
    [
        ("delimiter: ','", ["a;b\nx;1\ny;1,5\n"], "separated by ';'. Correct `delimiter`"),
        ("delimiter: ';'", ["a;b\nx;12.000\n"], "`12.000` .* thousands separator"),
        ("support_multi_line: false", ['a,b\n1,"x\ny"\n'], "Line 3 .* `support_multi_line: true`"),
        ("support_multi_line: true", ['a,b\n1,"x\n2,y\n'], "Line 2 .* quote"),
        ("support_multi_line: 'false'", ["a\nx\n"], "Write true or false"),
        ("header: from_first_file", ["a,b\n1,2\n", "a,b\n3,4\n"], "starts with the header too"),
        ("encoding: windows1252", ["\ufeffa\nKöln\n"], "byte order mark, so it is not windows1252"),
        ("encoding: klingon", ["a\nx\n"], "`klingon` .* unknown"),
    ],
)
def test_a_file_that_contradicts_its_mltable_is_refused(tmp_path, options, files, message):
    with pytest.raises(TableError, match=message):
        mltable(tmp_path, f"[read_delimited: {{{options}}}]", {f"{n}.csv": text for n, text in enumerate(files)})


@pytest.mark.parametrize("delimiter", ",;\t| ^]")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_whatever_the_csv_module_writes_is_read_back(delimiter, quoting):
    draw = random.Random(0)
    pieces = ["", "a", " ", '"', "\n", "\\", delimiter]
    rows = [["".join(draw.choices(pieces, k=4)) for _ in range(3)] + ["end"] for _ in range(500)]
    written = io.StringIO()
    csv.writer(written, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
    records = read_records("a.csv", written.getvalue().split("\n"), Dialect(delimiter, multi_line=True, trims=False))
    assert [fields for _, fields in records] == rows


def test_the_caller_can_give_types(tmp_path):
    folder = folder_with(tmp_path, {"a.csv": 'a,b,c\n3.10,"0,5",01/02/2024\n'})
    table = read_table(folder, {"a": "string", "b": "float", "c": "string"})
    assert cells(table) == {"a": ["3.10"], "b": [0.5], "c": ["01/02/2024"]}


def test_no_part_of_a_folder_is_passed_over(tmp_path):
    folder = folder_with(tmp_path, {"1.csv": "a\n1\n", "2.csv": "", "README.txt": "About the data"})
    assert cells(read_table(folder)) == {"a": [1]}
    with pytest.raises(TableError, match="3.csv.gz may be a part of the table"):
        read_table(folder_with(tmp_path, {"3.csv.gz": b"\x1f\x8b"}))


def test_long_whole_numbers_with_gaps_are_not_rounded(tmp_path):
    expected = {"id": [9007199254740993, "gap"], "n": [1, "gap"]}
    folder_with(tmp_path, {"a.jsonl": '{"id": 9007199254740993, "n": 1}\n{"id": null}\n'})
    pq.write_table(pa.table({"id": [9007199254740993, None], "n": [1, None]}), tmp_path / "a.parquet")
    for name in ("a.jsonl", "a.parquet"):
        table = read_table(str(tmp_path / name))
        assert cells(table) == expected
        assert table["n"].dtype == "float64"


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
    loaded = types.SimpleNamespace(to_pandas_dataframe=lambda: pd.DataFrame({"theirs": ["01"]}))
    monkeypatch.setitem(sys.modules, "mltable", types.SimpleNamespace(load={str(tmp_path): loaded}.get))
    assert cells(mltable(tmp_path, "[read_delta_lake]", {})) == {"theirs": ["01"]}


@pytest.mark.parametrize(("module", "package"), [("yaml", "pyyaml"), ("pandas", "pandas")])
def test_a_missing_package_is_named(tmp_path, monkeypatch, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(TableError, match=f"Add `{package}`"):
        mltable(tmp_path, "[read_delimited]", {"a.csv": CLEAN})
