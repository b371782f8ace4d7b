import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

X = lg.LRDMvNormal(np.zeros(5), [[1], [2], [1], [-1], [3]], 1).sample(100, rng=0)
fitted = lg.FactorEM(1, 1, random_state=0).fit(X)

# %% information-criteria
exact = DERIVATIONS["information-criteria"].at(w=np.ones(100), l=fitted.score_samples(X), p=15)
exact.assert_close(score=fitted.score(X), aic=fitted.aic(X), bic=fitted.bic(X))

# %% parameter-counts
exact = DERIVATIONS["parameter-counts"].at(K=1, d=5, q=1)
exact.assert_close(factor=fitted.aic(X) / 2 + 100 * fitted.score(X))
