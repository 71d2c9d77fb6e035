"""Periods, origins, and that no forecast sees its future."""

import numpy as np
import pandas as pd
import pytest
from runyard_automl.algorithms import ALGORITHMS
from runyard_automl.messages import InputError
from runyard_automl.model.timeline import STEP
from runyard_automl.spaces import space_of
from runyard_automl.validation import Validator
from test_automl_prepare import decided


def sales(days=70, start="2024-01-01", frequency="D", shops=(1, 2)):
    """A trend and a week's pattern, in no order."""
    dates = pd.date_range(start, periods=days, freq=frequency)
    since = (dates - pd.Timestamp("2024-01-01")).days
    level = 50 + 0.2 * since + 10 * (dates.dayofweek == 5) + np.random.default_rng(0).normal(0, 0.2, days)
    parts = [pd.DataFrame({"date": dates.astype(str), "shop": shop, "y": level * 10**shop}) for shop in shops]
    return pd.concat(parts).sample(frac=1, random_state=0, ignore_index=True)


def keys(**forecasting):
    usual = {"time_column_name": "date", "time_series_id_column_names": "shop", "forecast_horizon": 7}
    return {"task": "forecasting", "forecasting": {**usual, **forecasting}}


def test_each_fold_validates_the_horizon_after_its_training_rows():
    prepared, _ = decided(sales(), n_cross_validations=3, test_data_size=0.1, **keys(cv_step_size=2))
    steps = prepared.rows.table[STEP].to_numpy()
    assert [steps[fold.training].max() for fold in prepared.folds] == [51, 53, 55]
    for fold in prepared.folds:
        assert sorted(set(steps[fold.validation] - steps[fold.training].max())) == list(range(1, 8))
    assert sorted(set(prepared.test.table[STEP])) == list(range(63, 70))


@pytest.mark.parametrize("name", ["elastic_net", "light_gbm", *(n for n in ALGORITHMS if ALGORITHMS[n].classical)])
def test_a_forecast_reads_no_target_after_its_origin(name):
    prepared, _ = decided(
        sales(), sales(14, "2024-03-11"), **keys(target_lags=[1, 2, 7], country_or_region_for_holidays="US")
    )
    config = space_of(name, 140, False).starts[0] | ({} if ALGORITHMS[name].classical else {"lagged": True})
    before = Validator(prepared, name).predictions(config, None)
    assert np.abs(before / prepared.rows.target[prepared.validated] - 1).mean() < 0.15

    first_week = prepared.rows.table[STEP].to_numpy()[prepared.validated] < 77
    prepared.rows.target[prepared.validated[~first_week]] *= 3
    assert np.array_equal(before, Validator(prepared, name).predictions(config, None))
    prepared.rows.target[prepared.validated[first_week]] *= 3
    after = Validator(prepared, name).predictions(config, None)
    assert np.array_equal(before[first_week], after[first_week])
    assert not np.array_equal(before, after)


@pytest.mark.parametrize(
    ("made", "given", "period", "season"),
    [
        ("h", "H", "hour", 24),
        ("15min", None, "15 minutes", 4),
        ("D", None, "day", 7),
        ("B", None, "business day", 5),
        ("W-THU", "W", "week", 1),
        ("4W", None, "4 weeks", 13),
        ("ME", None, "month", 12),
        ("MS", "M", "month", 12),
        ("QS", None, "3 months", 4),
        ("YE", None, "12 months", 1),
    ],
)
def test_periods_are_numbered_in_a_row(made, given, period, season):
    prepared, _ = decided(sales(90, frequency=made, shops=[1]), **keys(frequency=given))
    assert (str(prepared.timeline.frequency), prepared.timeline.season) == (period, season)
    assert set(np.diff(prepared.rows.table[STEP])) == {1}


@pytest.mark.parametrize("form", ["%Y-%m", "%Y%m", "%b %Y", "%Y%m%d", "%d.%m.%y"])
def test_a_time_column_may_be_terse(form):
    training = sales(30, frequency="MS", shops=[1])
    prepared, _ = decided(training.assign(date=pd.to_datetime(training["date"]).dt.strftime(form)), **keys())
    assert list(prepared.rows.table["date"]) == list(pd.date_range("2024-01-01", periods=30, freq="MS"))


def test_rows_of_one_period_are_merged_if_asked():
    training = sales(140)
    prepared, notices = decided(training, **keys(frequency="W-SUN", target_aggregate_function="Sum"))
    assert len(prepared.rows) == 40 and prepared.rows.target.sum() == pytest.approx(training["y"].sum())
    assert "merged" in notices


def test_odd_rows_are_left_out_with_a_notice():
    training = pd.concat([sales(), sales().head(2), sales(3, shops=[3])], ignore_index=True)
    prepared, notices = decided(training, **keys(short_series_handling_config="drop", use_stl="season"))
    assert len(prepared.rows) == 140
    assert all(text in notices for text in ("2 rows repeating", "`shop=3`", "use_stl"))


def test_imputers_carry_forward_within_a_series_and_fill_the_target():
    training = sales().sort_values(["date", "shop"], ignore_index=True).assign(price=np.arange(140.0))
    training.loc[10, ["price", "y"]] = np.nan
    imputers = [
        {"fields": ["price"], "parameters": {"strategy": "ffill"}},
        {"fields": ["y"], "parameters": {"strategy": "constant", "fill_value": "0"}},
    ]
    prepared, _ = decided(training, featurization={"transformer_params": {"imputer": imputers}}, **keys())
    assert (prepared.rows.table["price"][10], prepared.rows.target[10]) == (8, 0)


@pytest.mark.parametrize(
    ("training", "job", "message"),
    [
        (sales(), keys(time_column_name=None), "needs `forecasting.time_column_name`"),
        (sales(), keys(time_column_name="day"), "Its columns are `date`"),
        (sales().assign(date="soon"), keys(), "cannot be read as dates"),
        (sales().replace("2024-01-09", "soon"), keys(), "cannot be read as dates.*`soon`"),
        (sales().replace("2024-01-09", None), keys(), "2 rows with a target and no `date`"),
        (sales(), {**keys(), "test": sales(7, "2024-03-11", shops=[1, 4])}, "no earlier rows .* `shop=4`"),
        (sales(), keys(time_series_id_column_names=None), "duplicate time stamps.*time_series_id_column_names"),
        (sales(), keys(frequency="daily"), "as pandas writes them"),
        (sales(), keys(frequency="s"), "nearly all are empty"),
        (sales(), keys(forecast_horizon=70), "lower the horizon"),
        (sales(), keys(target_lags=0), "at least 1"),
        (sales(), keys(country_or_region_for_holidays="Atlantis"), "ISO code"),
        (sales(), {**keys(), "test": sales(7, "2024-03-01")}, "later dates only"),
        (sales(), {**keys(), "test": sales(7, "2024-03-11", shops=[4])}, "none of the series"),
        (pd.concat([sales(), sales(3, shops=[3])]), keys(short_series_handling_config="none"), "`shop=3`"),
    ],
)
def test_bad_input_is_explained(training, job, message):
    with pytest.raises(InputError, match=message):
        decided(training.reset_index(drop=True), **job)
