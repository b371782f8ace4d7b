import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

mu, F, D = np.array([0, 1, 2]), np.array([[1, 0], [2, 1], [1, -1]]), np.array([1, 2, 0.5])
g, x = lg.LRDMvNormal(mu, F, D), np.array([1, 1, 0])
model = {"mu": mu, "F": F, "D": D}

# %% woodbury
DERIVATIONS["woodbury"].at(F=F, D=D, v=x).assert_close(precision=g.precision(), solve=g.solve(x))

# %% determinant-lemma
DERIVATIONS["determinant-lemma"].at(F=F, D=D).assert_close(logdet=g.logdet())

# %% low-rank-sampling
samples = g.sample(100_000, rng=0)
exact = DERIVATIONS["low-rank-sampling"].at(**model)
exact.assert_close(0.02, mean=samples.mean(axis=0), cov=np.cov(samples.T))

# %% least-squares-distance
exact = DERIVATIONS["least-squares-distance"].at(**model, x=x)
exact.assert_close(squared_mahalanobis=g.squared_mahalanobis(x))

# %% shared-origin
exact = DERIVATIONS["shared-origin"].at(**model, x=x, c=[100, -7, 3])
exact.assert_close(squared_mahalanobis=g.squared_mahalanobis(x))

# %% downdate
exact = DERIVATIONS["downdate"].at(B=g.cov() + np.diag([1, 0, 0]), U=[[1, 0, 0]], mu=mu, x=x)
exact.assert_close(logpdf=g.logpdf(x))

# %% latent-posterior
scores = g.latent(x)
DERIVATIONS["latent-posterior"].at(**model, x=x).assert_close(mean=scores.mean, cov=scores.cov())

# %% low-rank-conditional
conditional = g.condition([0], [3])
exact = DERIVATIONS["low-rank-conditional"].at(
    mu1=mu[:1], mu2=mu[1:], F1=F[:1], F2=F[1:], D1=D[:1], D2=D[1:], x1=[3]
)
exact.assert_close(mean=conditional.mean, cov=conditional.cov())
