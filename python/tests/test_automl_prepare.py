"""What `prepare` decides about a classification or a regression, and what it says of bad input."""

import sys

import numpy as np
import pandas as pd
import pytest
from runyard_automl.messages import InputError, Notices
from runyard_automl.prepare import prepare
from runyard_automl.settings import Settings
from runyard_tables.columns import Notation


def table(rows=60, **columns):
    return pd.DataFrame({"x": np.arange(rows) * 0.5, "y": np.resize(["a", "b"], rows), **columns})


def decided(training, /, validation=None, test=None, **keys):
    tables = {"training_data": training, "validation_data": validation, "test_data": test}
    settings, notices = Settings({"task": "classification", "target_column_name": "y", **keys}), Notices()
    prepared = prepare({key: each for key, each in tables.items() if each is not None}, Notation(), settings, notices)
    return prepared, "\n".join(notices.lines)


def imputer(field, **parameters):
    return {"transformer_params": {"Imputer": [{"fields": [field], "parameters": parameters}]}}


def test_columns_get_their_kinds():
    prepared, notices = decided(
        table(
            colour=np.resize(["red", "green", None], 60),
            day=pd.date_range("2024-01-01", periods=60).strftime("%d/%m/%Y"),
            review=[f"the {n}th thing was good" for n in range(60)],
            size=["?", *map(str, range(59))],
            flag=np.resize([True, False, False], 60),
            code=np.arange(60) % 4,
            key=[f"k{n}" for n in range(60)],
            same=1,
            empty=None,
        ),
        featurization={"mode": "Custom", "column_name_and_types": {"code": "Categorical", "x": "ignore"}},
    )
    kinds = {column.name: column.kind for column in prepared.columns}
    assert kinds == dict(colour="category", day="date", review="text", size="number", flag="category", code="category")
    assert prepared.rows.table["day"].iloc[1] == pd.Timestamp("2024-01-02")
    assert all(f"`{name}`" in notices for name in ("key", "same", "empty"))


def test_amounts_that_look_like_phone_numbers_can_be_made_numeric():
    gains = table(gain=[f"+{1_500_000 + 7 * n}" for n in range(60)])
    _, notices = decided(gains)
    assert "`gain` is left out" in notices
    assert "can make it `Numeric`" in notices

    prepared, _ = decided(gains, featurization={"mode": "Custom", "column_name_and_types": {"gain": "Numeric"}})
    assert prepared.rows.table["gain"].iloc[1] == 1_500_007


@pytest.mark.parametrize(
    ("rows", "keys", "sizes"),
    [
        (60, {}, [6] * 10),
        (1200, {"n_cross_validations": "auto"}, [400] * 3),
        (20_020, {}, [2002]),
        (60, {"n_cross_validations": "4"}, [15] * 4),
        (60, {"validation_data_size": "0.2"}, [12]),
        (60, {"validation_data_size": 0.2, "n_cross_validations": 3}, [12] * 3),
        (80, {"test_data_size": 0.25, "n_cross_validations": 2}, [30] * 2),
    ],
)
def test_validation_is_as_asked_or_as_on_azure(rows, keys, sizes):
    prepared, _ = decided(table(rows), **keys)
    assert [len(fold.validation) for fold in prepared.folds] == sizes
    for fold in prepared.folds:
        assert sorted([*fold.training, *fold.validation]) == list(range(len(prepared.rows)))
    assert not prepared.test or not set(prepared.test.table["x"]) & set(prepared.rows.table["x"])


def test_split_and_weight_columns_are_not_features():
    split = np.arange(60) < 40
    keys = {"cv_split_column_names": ["cv"], "weight_column_name": "w"}
    prepared, _ = decided(table(cv=split.astype(int), w=np.arange(60) + 1), **keys)
    assert list(prepared.folds[0].validation) == list(range(40, 60))
    assert [column.name for column in prepared.columns] == ["x"]
    assert prepared.rows.weights[1] == 2 * prepared.rows.weights[0]


def test_validation_data_wins_over_folds_and_may_spell_labels_otherwise():
    validation = table(10, y=np.resize([1.0, 0.0, np.nan, 7.0], 10))
    prepared, notices = decided(table(y=np.arange(60) % 2), validation, n_cross_validations=3, positive_label="0")
    assert list(prepared.rows.target[prepared.validated]) == [1, 0, 2, 1, 0, 2, 1, 0]
    assert list(prepared.labels) == [0, 1, 7] and prepared.positive == 0
    assert "`n_cross_validations` has no effect" in notices and "2 rows with no `y`" in notices and "`7`" in notices


def test_very_few_mistakes_among_numbers_are_gaps():
    prepared, notices = decided(table(1000, z=["62.634.44", *map(str, range(999))]))
    assert prepared.rows.table["z"].fillna(-1).tolist() == list(range(-1, 999))
    assert "`62.634.44`" in notices


def test_a_column_that_numbers_the_rows_is_no_feature():
    prepared, notices = decided(table(Id=np.arange(60) + 1, shop_id=np.arange(60) % 7))
    assert [column.name for column in prepared.columns] == ["x", "shop_id"]
    assert "`Id` is left out" in notices


def test_the_only_row_of_a_class_always_trains():
    prepared, notices = decided(table(y=["lone", "rare", "rare", *np.resize(["a", "b"], 57)]))
    assert all(0 in fold.training and {1, 2} & set(fold.training) for fold in prepared.folds)
    assert "No row of `lone` validates" in notices and "fewer rows of `rare`" in notices


def test_names_are_folded_and_what_is_not_done_is_named():
    training = {
        "allowed_training_algorithms": ["LightGBM", "XGBoostClassifier", "Prophet", "KNN"],
        "blocked_training_algorithms": ["knn"],
        "enable_onnx_compatible_models": "true",
        "enable_dnn_training": False,
    }
    prepared, notices = decided(
        table().rename(columns={"y": "7"}), target_column_name=7, primary_metric="AUCWeighted", training=training
    )
    assert prepared.algorithms == ["light_gbm", "xg_boost_classifier"]
    assert "`Prophet`" in notices and "onnx" in notices and "dnn" not in notices


def test_a_lightgbm_that_cannot_load_is_left_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    prepared, notices = decided(table())
    assert "light_gbm" not in prepared.algorithms and "libgomp" in notices


@pytest.mark.parametrize(
    ("training", "keys", "message"),
    [
        (table(), {"target_column_name": "Y"}, "Its columns are `x`, `y`"),
        (table(y=None), {}, "No row of `training_data` has a value"),
        (table(0), {}, "No row of `training_data` has a value"),
        (table(3), {}, "3 usable rows"),
        (table(y="a"), {}, "only the class `a`"),
        (table(y=["b"] + ["a"] * 59), {}, "Fewer than two classes"),
        (table(y=np.arange(60) / 7), {}, "use `task: regression`"),
        (table(), {"task": "regression"}, "use `task: classification`"),
        (table(y=2), {"task": "regression"}, "is 2 in every row"),
        (table(x=1), {}, "No column is left"),
        (table(), {"positive_label": "c"}, "the classes are `a`, `b`"),
        (table(w=-1), {"weight_column_name": "w"}, "negative"),
        (table(), {"weight_column_name": "w"}, "`weight_column_name` names `w`"),
        (table(cv=2), {"cv_split_column_names": ["cv"]}, "must hold 1"),
        (table(), {"n_cross_validations": 1}, "at least 2"),
        (table(), {"validation_data_size": 20}, "between 0 and 1"),
        (table(z="text"), {"featurization": {"mode": False}}, "`z` has values"),
        (table(z="text"), {"featurization": {"column_name_and_types": {"z": "Numeric"}}}, "`z` holds `text`"),
        (table(z=["about 5", *map(str, range(59))]), {}, "`z` holds numbers, but also `about 5`"),
        (table(z=["soon", *pd.date_range("2024", periods=59).astype(str)]), {}, "`z` holds dates, but also `soon`"),
        (table(z=np.resize(["01/02/2024", "03/02/2024"], 60)), {}, "the day or the month"),
        (table(y=["oops", *range(59)]), {"task": "regression"}, "`y` holds `oops`"),
        (table(), {"test": table(x="oops")}, "`test_data` cannot be read: .* `oops`"),
        (table(), {"test": table(y="c")}, "`test_data` has no row of the classes"),
        (table(), {"featurization": {"mode": False, "column_name_and_types": {"x": "Ignore"}}}, "to be `custom`"),
        (table(), {"featurization": imputer("x", missing_values=-1)}, "Remove `missing_values`"),
        (table(), {"featurization": imputer("x", strategy="ffill")}, "outside forecasting"),
        (table(), {"featurization": imputer("y", strategy="most_frequent")}, "The target `y` cannot"),
        (table(z=np.resize(["p", "q"], 60)), {"featurization": imputer("z", strategy="mean")}, "has no mean"),
        (table(), {"featurization": {"column_name_and_types": {"x": "Float"}}}, "Use Numeric"),
        (table(), {"featurization": imputer("x", strategy="constant")}, "needs a `fill_value`"),
        (table(), {"featurization": imputer("x", strategy="guess")}, "no strategy `guess`"),
        (table(), {"training": {"allowed_training_algorithms": ["ElasticNet"]}}, "leave no algorithm"),
        (table(), {"validation": table().drop(columns="x")}, "`validation_data` lacks `x`"),
        (table(), {"validation": table(y="a")}, "all have the class `a`"),
    ],
)
def test_bad_input_is_explained(training, keys, message):
    with pytest.raises(InputError, match=message):
        decided(training, **keys)
