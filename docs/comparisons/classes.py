import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

y = np.arange(40) % 2
X = lg.MvNormal([0, 0], [[2, 1], [1, 2]]).sample(40, rng=0) + 2 * y[:, None]
fitted = lg.Classifier(lg.EM(shrinkage=0)).fit(X, y)
components = fitted.mixture_.components

# %% class-blend
centered = X - np.array([component.mean for component in components])[y]
target = np.mean(centered**2, axis=0 if fitted.shrinkage_target_ == "diagonal" else None)
unshrunk_fraction, pooling = 1 - fitted.shrinkage_, fitted.pooling_
cov_weights = {
    "a": unshrunk_fraction * (1 - pooling),
    "b": unshrunk_fraction * pooling,
    "gamma": 1 - unshrunk_fraction,
}
factors = {"F": centered[y == 0].T / 20**0.5, "L": centered.T / 40**0.5, "D": [0, 0], "E": [0, 0]}
exact = DERIVATIONS["class-blend"].at(**factors, **cov_weights, T=target * np.ones(2))
exact.assert_close(cov=components[0].cov())

# %% class-posterior
exact = DERIVATIONS["class-posterior"].at(
    w=[1, 1], l=[component.logpdf(X[0]) for component in components], tau=fitted.temperature_
)
exact.assert_close(probabilities=fitted.predict_proba(X)[0])
