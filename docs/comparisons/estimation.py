import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

X = np.array([[0, 1], [2, 5], [3, -1], [7, 2], [1, 1], [4, 0], [5, 5], [2, 2]])
full_fit = lg.EM(shrinkage=0).fit(X).mixture_

# %% maximum-likelihood
exact = DERIVATIONS["maximum-likelihood"].at(X=X, W=np.ones(8))
exact.assert_close(mean=full_fit.mean, cov=full_fit.cov())

# %% merging-statistics
exact = DERIVATIONS["merging-statistics"].at(X1=X[:5], W1=np.ones(5), X2=X[5:], W2=np.ones(3))
exact.assert_close(mean=full_fit.mean, cov=full_fit.cov())

# %% streaming-update
first_batch, second_batch = X[:5], X[5:]
incremental_fit = lg.EM(shrinkage=0).fit(first_batch).partial_fit(second_batch).mixture_
previous_statistics = {
    "nu": 5,
    "m0": first_batch.mean(axis=0),
    "S0": np.cov(first_batch.T, bias=True),
}
exact = DERIVATIONS["streaming-update"].at(
    **previous_statistics, w=3, m=second_batch.mean(axis=0), S=np.cov(second_batch.T, bias=True)
)
exact.assert_close(mean=incremental_fit.mean, cov=incremental_fit.cov())
