"""Fits a ridge regression that predicts how far diabetes has progressed after one year."""

import argparse
from pathlib import Path

import joblib
import mlflow
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score, root_mean_squared_error
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

Array = NDArray[np.float64]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a CSV file whose last column is the target")
    parser.add_argument("--regularization-rate", type=float, default=0.1, help="the L2 penalty for each sample")
    parser.add_argument("--model-folder", type=Path, default=Path("outputs"))
    return parser.parse_args()


def plot_predictions(actual: Array, predicted: Array) -> Figure:
    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.subplots()
    axes.scatter(actual, predicted, alpha=0.6)
    axes.axline((150, 150), slope=1, color="gray", linestyle="--")
    axes.set(xlabel="Actual progression", ylabel="Predicted progression", title="Held-out patients")
    return figure


def main() -> None:
    arguments = parse_arguments()
    table = np.loadtxt(arguments.data, delimiter=",", skiprows=1)
    train_x, test_x, train_y, test_y = train_test_split(table[:, :-1], table[:, -1], test_size=0.25, random_state=42)
    print(f"Training on {len(train_y)} patients, and testing on {len(test_y)}")

    with mlflow.start_run():
        mlflow.set_tag("model", "ridge")
        mlflow.log_param("regularization_rate", arguments.regularization_rate)
        model = make_pipeline(StandardScaler(), Ridge(alpha=arguments.regularization_rate * len(train_y)))
        for fold, score in enumerate(cross_val_score(model, train_x, train_y, cv=5, scoring="r2")):
            print(f"Fold {fold}: R2 {score:.3f}")
            mlflow.log_metric("fold_r2", score, step=fold)

        predicted = model.fit(train_x, train_y).predict(test_x)
        metrics = {"r2": r2_score(test_y, predicted), "rmse": root_mean_squared_error(test_y, predicted)}
        print(f"Held out: R2 {metrics['r2']:.3f}, RMSE {metrics['rmse']:.1f}")
        mlflow.log_metrics(metrics)
        mlflow.log_figure(plot_predictions(test_y, predicted), "predictions.png")

    arguments.model_folder.mkdir(exist_ok=True)
    joblib.dump(model, arguments.model_folder / "model.joblib")


if __name__ == "__main__":
    main()
