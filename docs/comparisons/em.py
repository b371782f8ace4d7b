import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

X = lg.Mixture([1, 2], lg.MvNormal([[0], [3]], [[1]])).sample(200, rng=0)
fitted = lg.EM(2, shrinkage=0, tol=1e-12, random_state=0).fit(X)
mixture, responsibilities = fitted.mixture_, fitted.predict_proba(X)
weighted_densities = mixture.weights * [component.pdf(X[0]) for component in mixture.components]

# %% em-lower-bound
DERIVATIONS["em-lower-bound"].at(a=weighted_densities, u=responsibilities[0]).assert_close(
    bound=mixture.logpdf(X[0])
)
assert DERIVATIONS["em-lower-bound"].at(a=weighted_densities, u=[1, 1])["bound"] < mixture.logpdf(
    X[0]
)

# %% truncated-bound
exact = DERIVATIONS["truncated-bound"].at(a=[weighted_densities.max()], u=[1])  # One candidate.
exact.assert_close(bound=mixture.logpdf(X[0]) + np.log(responsibilities[0].max()))

# %% em-weights
DERIVATIONS["em-weights"].at(n_c=responsibilities.sum(axis=0)).assert_close(
    1e-5, weights=mixture.weights
)
