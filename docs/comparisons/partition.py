import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

mu, Sigma = np.array([1, 2, 0]), np.array([[3, 1, 1], [1, 2, 0], [1, 0, 2]])
g = lg.MvNormal(mu, Sigma)
blocks = {"Sigma11": Sigma[:1, :1], "Sigma21": Sigma[1:, :1], "Sigma22": Sigma[1:, 1:]}
means = {"mu1": mu[:1], "mu2": mu[1:]}

# %% completing-the-square
from_precision = lg.MvNormal.from_precision([1, -1], [[2, 1], [1, 2]])
exact = DERIVATIONS["completing-the-square"].at(P=[[2, 1], [1, 2]], h=[1, -1])
exact.assert_close(mean=from_precision.mean, cov=from_precision.cov())

# %% block-inverse
DERIVATIONS["block-inverse"].at(**blocks).assert_close(precision=g.precision(), logdet=g.logdet())

# %% marginal
exact = DERIVATIONS["marginal"].at(**blocks, **means, x1=[4])
exact.assert_close(logpdf=g.marginal([0]).logpdf([4]))

# %% conditional
conditional = g.condition([0], [4])
exact = DERIVATIONS["conditional"].at(**blocks, **means, x1=[4])
exact.assert_close(
    mean=conditional.mean, cov=conditional.cov(), precision_form_mean=conditional.mean
)

# %% conditional-root
exact = DERIVATIONS["conditional-root"].at(**blocks)
exact.assert_close(cholesky=g.cholesky(), conditional_root=g.condition([0], [4]).cholesky())
