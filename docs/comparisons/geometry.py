import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

mu, Sigma, x = np.array([1, 2]), np.array([[3, 1], [1, 2]]), np.array([0, 4])
g = lg.MvNormal(mu, Sigma)

# %% cholesky
exact = DERIVATIONS["cholesky"].at(Sigma=Sigma)
exact.assert_close(cholesky=g.cholesky(), precision=g.precision())

# %% eigen
variances, axes = g.principal_axes(2)
exact = DERIVATIONS["eigen"].at(U=axes, Lambda=variances, mu=mu, x=x)
exact.assert_close(cov=Sigma, squared_mahalanobis=g.squared_mahalanobis(x))

# %% permutation
permuted = g.marginal([1, 0])
exact = DERIVATIONS["permutation"].at(mu=mu, Sigma=Sigma, Pi=[[0, 1], [1, 0]])
exact.assert_close(mean=permuted.mean, cov=permuted.cov())

# %% affine
transformed = g.affine([[1, 1]], [10])
exact = DERIVATIONS["affine"].at(mu=mu, Sigma=Sigma, A=[[1, 1]], b=[10])
exact.assert_close(mean=transformed.mean, cov=transformed.cov())
