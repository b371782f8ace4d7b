import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

gaussian = lg.LRDMvNormal(np.zeros(4), [[1], [2], [1], [-1]], 1)
cluster1, cluster2 = gaussian.sample(100, rng=0), 50 + gaussian.sample(300, rng=1)
X, scatters = (
    np.r_[cluster1, cluster2],
    [np.cov(cluster.T, bias=True) for cluster in (cluster1, cluster2)],
)
options = {"shrinkage": 0, "tol": 1e-13, "random_state": 0}
shrunk = lg.EM(shrinkage=10, shrinkage_target="diagonal").fit(cluster1).mixture_

# %% em-shrinkage
exact = DERIVATIONS["em-shrinkage"].at(S=scatters[0], Psi=10 / 100 * cluster1.var(axis=0))
exact.assert_close(cov=shrunk.cov())

# %% shrinkage-target
exact = DERIVATIONS["shrinkage-target"].at(T=cluster1.var(axis=0), nu=10, K=1, N=100)
exact.assert_close(diagonal=shrunk.cov() - scatters[0])

# %% rounded-rows
samples = gaussian.sample(100_000, rng=0)
DERIVATIONS["rounded-rows"].at(h=1).assert_close(1e-3, variance=np.var(samples - samples.round()))

# %% tied-covariance
tied = lg.EM(2, tied=True, **options).fit(X).mixture_
exact = DERIVATIONS["tied-covariance"].at(n_c=[100, 300], S=scatters)
exact.assert_close(cov=tied.components[0].cov())

# %% shared-noise
shared = lg.FactorEM(2, 0, noise="shared", **options).fit(X).mixture_
exact = DERIVATIONS["shared-noise"].at(n_c=[100, 300], R=scatters)
exact.assert_close(diag=shared.components[0].diag)

# %% isotropic-noise
[g] = lg.FactorEM(1, 1, noise="isotropic", **options).fit(cluster1).mixture_.components
residual_variances = np.diag(scatters[0] - g.factor @ g.factor.T)
DERIVATIONS["isotropic-noise"].at(R_j=residual_variances).assert_close(1e-6, variance=g.diag[0])
