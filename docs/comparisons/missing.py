import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

mu, F, D = np.array([0, 1, 2]), np.array([[1, 0], [2, 1], [1, -1]]), np.array([1, 2, 0.5])
g, x = lg.LRDMvNormal(mu, F, D), np.array([3, np.nan, np.nan])
Sigma, inputs = g.cov(), {"mu1": mu[:1], "mu2": mu[1:], "x1": x[:1]}
blocks = {"Sigma11": Sigma[:1, :1], "Sigma21": Sigma[1:, :1], "Sigma22": Sigma[1:, 1:]}

# %% missing-zero-weight
exact = DERIVATIONS["missing-zero-weight"].at(**inputs, F1=F[:1], F2=F[1:], D1=D[:1], D2=D[1:])
exact.assert_close(logpdf=g.logpdf(x, observed=~np.isnan(x)), mean=g.impute(x)[0][1:])

# %% missing-factor-covariance
exact = DERIVATIONS["missing-factor-covariance"].at(F1=F[:1], F2=F[1:], D1=D[:1], D2=D[1:])
exact.assert_close(cov=g.condition([0], [3]).cov())

# %% missing-expected-scatter
completed_samples = g.sample_missing(np.tile(x, (100_000, 1)), rng=0)
exact = DERIVATIONS["missing-expected-scatter"].at(**inputs, **blocks, c1=[0], c2=[0, 0])
exact.assert_close(0.01, scatter=completed_samples.T @ completed_samples / 100_000)

# %% conditional-draw
missing_samples = g.sample_missing(np.tile(x, (100_000, 1)), rng=0)[:, 1:]
exact = DERIVATIONS["conditional-draw"].at(**inputs, **blocks)
exact.assert_close(0.02, mean=missing_samples.mean(axis=0), cov=np.cov(missing_samples.T))

# %% missing-measurement
posterior = lg.LinearGaussian(np.eye(3), lg.MvNormal(np.zeros(3), np.eye(3))).posterior(g, x)
exact = DERIVATIONS["missing-measurement"].at(
    mu=mu, Sigma=Sigma, A=[[1, 0, 0]], b=[0], Psi=[[1]], y=[3]
)
exact.assert_close(mean=posterior.mean, cov=posterior.cov())
