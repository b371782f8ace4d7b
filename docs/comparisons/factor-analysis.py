import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

X = lg.LRDMvNormal(np.zeros(5), [[1], [2], [1], [-1], [3]], 1).sample(500, rng=0)
[g] = lg.FactorEM(1, 1, shrinkage=0, tol=1e-13, random_state=0).fit(X).mixture_.components
S = np.cov(X.T, bias=True)
inputs = {"S": S, "F": g.factor, "D": g.diag}

# %% factor-em
exact = DERIVATIONS["factor-em"].at(**inputs)
exact.assert_close(1e-5, factor=g.factor, diag=g.diag)  # The fit is a fixed point.

# %% factor-gradients
exact = DERIVATIONS["factor-gradients"].at(**inputs)
exact.assert_close(1e-5, factor_gradient=np.zeros((5, 1)), diag_gradient=np.zeros(5))

# %% factor-given-diagonal
eigenvalues, eigenvectors = np.linalg.eigh(S / np.sqrt(np.outer(g.diag, g.diag)))
exact = DERIVATIONS["factor-given-diagonal"].at(
    D=g.diag, U=eigenvectors[:, -1:], Lambda=eigenvalues[-1:]
)
exact.assert_close(1e-5, cov=g.cov())

# %% nystrom-minorant
exact = DERIVATIONS["nystrom-minorant"].at(**inputs, W=g.factor / g.diag[:, None])
exact.assert_close(bound=g.logpdf(X).mean())

# %% factor-diagonal-update
exact = DERIVATIONS["factor-diagonal-update"].at(**inputs)
exact.assert_close(1e-5, diag=g.diag, stationary_diag=g.diag)

# %% factor-coordinate-optimum
perturbed_cov = g.cov() + np.diag([0.5, 0, 0, 0, 0])
exact = DERIVATIONS["factor-coordinate-optimum"].at(S=S, Sigma=perturbed_cov, e=[1, 0, 0, 0, 0])
exact.assert_close(1e-5, step=-0.5)
