"""Classify handwritten digits with missing pixels, and detect a class absent from training."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import lrdgauss as lg


def main():
    X_train, X_test, y_train, y_test = train_test_split(
        *load_digits(return_X_y=True), random_state=0
    )
    fitted = lg.Classifier().fit(X_train[y_train != 4], y_train[y_train != 4])

    is_known = y_test != 4
    X_missing = np.where(np.random.default_rng(0).random(X_test.shape) < 0.3, np.nan, X_test)
    print(f"Accuracy: {fitted.score(X_test[is_known], y_test[is_known]):.3f}")
    missing_accuracy = fitted.score(X_missing[is_known], y_test[is_known])
    print(f"Accuracy with 30% of the pixels missing: {missing_accuracy:.3f}")
    print(f"Area under the ROC curve: {roc_auc_score(is_known, fitted.score_samples(X_test)):.3f}")


if __name__ == "__main__":
    main()
