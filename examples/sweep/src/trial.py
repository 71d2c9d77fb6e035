"""Trains a small network on handwritten digits, and reports its accuracy after each epoch."""

import argparse
from pathlib import Path

import joblib
import mlflow
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

EPOCHS = 60
BRIGHTEST_PIXEL = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learning-rate", type=float, required=True)
    parser.add_argument("--hidden-units", type=int, required=True)
    parser.add_argument("--model-folder", type=Path, required=True)
    arguments = parser.parse_args()

    pixels, digits = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(pixels / BRIGHTEST_PIXEL, digits, random_state=0)
    model = MLPClassifier([arguments.hidden_units], learning_rate_init=arguments.learning_rate, random_state=0)
    for epoch in range(EPOCHS):
        accuracy = model.partial_fit(train_x, train_y, classes=range(10)).score(test_x, test_y)
        print(f"Epoch {epoch}: accuracy {accuracy:.3f}")
        mlflow.log_metric("accuracy", accuracy, step=epoch)
    joblib.dump(model, arguments.model_folder / "model.joblib")


if __name__ == "__main__":
    main()
