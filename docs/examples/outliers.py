"""Outlier scores for 2,000 simulated sensors from 300 samples, too few for a dense covariance."""

import numpy as np
from sklearn.metrics import roc_auc_score

import lrdgauss as lg


def main():
    rng = np.random.default_rng(0)
    dim = 2000
    true_model = lg.LRDMvNormal(
        np.zeros(dim), rng.normal(size=(dim, 5)), rng.uniform(0.1, 0.5, dim)
    )
    train, test = true_model.sample(300, rng=rng), true_model.sample(200, rng=rng)

    # In an outlier, 20 sensors repeat an old measurement. Each value is typical by itself.
    is_outlier = np.arange(len(test)) < 20
    for index in np.flatnonzero(is_outlier):
        stuck_sensors = rng.choice(dim, 20, replace=False)
        test[index, stuck_sensors] = train[index, stuck_sensors]

    for name, rank in {"Independent sensors": 0, "Five factors": 5}.items():
        scores = -lg.FactorEM(1, rank, random_state=0).fit(train).score_samples(test)
        print(f"{name}, area under the ROC curve: {roc_auc_score(is_outlier, scores):.2f}")


if __name__ == "__main__":
    main()
