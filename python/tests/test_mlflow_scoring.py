"""What a deployment without a scoring script hands to its MLflow model, and makes of the answer."""

import json

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import score_mlflow_batch
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema, TensorSpec
from runyard_serving.model import Model
from runyard_tables.definition import files_under
from test_tables import folder_with


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    def save(function, *inputs):
        class Wrapper(mlflow.pyfunc.PythonModel):
            def predict(self, context, model_input):
                return function(model_input)

        signature = ModelSignature(Schema(list(inputs)))
        mlflow.pyfunc.save_model(tmp_path / "model", python_model=Wrapper(), signature=signature, pip_requirements=[])
        monkeypatch.setenv("AZUREML_MODEL_DIR", str(tmp_path))
        return Model()

    return save


@pytest.fixture
def score(tmp_path, monkeypatch):
    def lines(files):
        folder = folder_with(tmp_path / "data", files)
        monkeypatch.setenv("AZURE_ML_INPUT_JOB_DATA_PATH", folder)
        score_mlflow_batch.init()
        return [line for file in files_under(folder) for line in score_mlflow_batch.run([file])]

    return lines


def test_strings_reach_the_model_as_they_are_written(deploy, score):
    model = deploy(lambda rows: rows["a"] + "|" + rows["b"].astype(str), ColSpec("string", "a"), ColSpec("double", "b"))
    files = {"1.csv": 'a,b\n3.10,"0,5"\n', "2.csv": "a,b\n01/02/2024,1\n", "3.csv": "a,b\n", ".DS_Store": b"\0"}
    assert score(files) == ["0,3.10|0.5,1.csv", "0,01/02/2024|1.0,2.csv"]
    rows = model.input_from([[7, "1,234.5"], [None, 1]])
    assert rows.to_dict("list") == {"a": ["7", None], "b": [1234.5, 1]}


@pytest.mark.parametrize(
    ("more", "expected"),
    [("", ["0,1,1.txt", "1,2,1.txt", "0,3,2.txt"]), (", skip: 1", ["0,2,1.txt", "0,3,2.txt"])],
)
def test_the_mltable_of_a_batch_input_decides(deploy, score, more, expected):
    deploy(lambda rows: rows["Column2"], ColSpec("long", "Column2"))
    table = f"paths: [pattern: '*.txt']\ntransformations: [read_delimited: {{delimiter: ':', header: no_header}}{more}]"
    assert score({"MLTable": table, "1.txt": "x:1\ny:2\n", "2.txt": "z:3\n", "notes.md": "Not data"}) == expected


@pytest.mark.parametrize("function", [lambda rows: rows.dropna(), lambda rows: {"x": rows["a"], "y": rows["a"][:1]}])
def test_predictions_that_do_not_match_the_rows_are_refused(deploy, score, function):
    deploy(function, ColSpec("double", "a"))
    with pytest.raises(ValueError, match="1 predictions for the 2 rows of 1.csv"):
        score({"1.csv": "a\nNA\n2\n"})


def test_predictions_keep_their_values(deploy):
    answer = pd.DataFrame({"p": [1.23456789e-12, np.nan], "n": [2**60 + 1, 0], "at": pd.to_datetime(["2024", None])})
    model = deploy(lambda rows: {"table": answer, "times": answer["at"].to_numpy()}, ColSpec("double", "a"))
    assert json.loads(json.dumps(model.predict(model.input_from([[1], [2]])))) == {
        "table": [{"p": 1.23456789e-12, "n": 2**60 + 1, "at": "2024-01-01T00:00:00"}, {"p": None, "n": 0, "at": None}],
        "times": ["2024-01-01T00:00:00", None],
    }


def test_dates_are_read_as_in_tables(deploy):
    model = deploy(lambda rows: rows["at"].dt.month, ColSpec("datetime", "at"))
    assert model.predict(model.input_from([["01/02/2024"], ["25/03/2024"]])) == [2, 3]
    for value, message in (("01/02/2024", "the day or the month"), (1704067200000, "is not a date")):
        with pytest.raises(ValueError, match=message):
            model.input_from([[value]])


def test_a_malformed_table_is_refused(deploy):
    model = deploy(lambda rows: rows["a"], ColSpec("double", "a"), ColSpec("double", "b"))
    with pytest.raises(ValueError, match="differ in length"):
        model.input_from({"columns": ["a", "b"], "data": [[1, 2], [3]]})
    with pytest.raises(ValueError, match="the same name"):
        model.input_from({"columns": ["a", "a"], "data": [[1, 2]]})


def test_a_tensor_is_not_cut_to_fit_its_type(deploy):
    model = deploy(lambda tensor: tensor.sum(axis=1), TensorSpec(np.dtype("uint8"), (-1, 2)))
    assert model.predict(model.input_from([[1.0, 255]])) == [256]
    for row in ([0.5, 1], [256, 1]):
        with pytest.raises(ValueError, match="do not fit the model's type uint8"):
            model.input_from({"data": [row]})
