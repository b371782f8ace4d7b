import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

w, mu, Sigma = [1, 3], np.array([[0, 0], [2, 1]]), np.array([[[2, 1], [1, 2]], [[1, 0], [0, 3]]])
mixture, model = lg.Mixture(w, lg.MvNormal(mu, Sigma)), {"w": w, "mu": mu, "Sigma": Sigma}

# %% mixture-density
exact = DERIVATIONS["mixture-density"].at(**model, x=[1, 1])
exact.assert_close(logpdf=mixture.logpdf([1, 1]), responsibilities=mixture.responsibilities([1, 1]))

# %% mixture-moments
DERIVATIONS["mixture-moments"].at(**model).assert_close(mean=mixture.mean, cov=mixture.cov())

# %% mixture-conditional
blocks = {"Sigma11": Sigma[:, :1, :1], "Sigma21": Sigma[:, 1:, :1], "Sigma22": Sigma[:, 1:, 1:]}
conditional = mixture.condition([0], [1])
exact = DERIVATIONS["mixture-conditional"].at(w=w, mu1=mu[:, :1], mu2=mu[:, 1:], **blocks, x1=[1])
exact.assert_close(weights=conditional.weights, mean=conditional.mean, cov=conditional.cov())

# %% mixture-posterior
posterior = lg.LinearGaussian([[1, 1]], lg.MvNormal([0], [[1]])).posterior(mixture, [2])
exact = DERIVATIONS["mixture-posterior"].at(**model, A=[[1, 1]], b=[0], Psi=[[1]], y=[2])
exact.assert_close(weights=posterior.weights)

# %% mixture-quantile
separated = lg.Mixture([1, 3], lg.MvNormal([[0], [20]], [[1]]))
[x] = separated.quantile(0.25)
tails = lg.MvNormal([0], [[1]]).marginal_cdf([[-x], [x - 20]])[:, 0]
exact = DERIVATIONS["mixture-quantile"].at(omega=[0.25, 0.75], s=[1, 0], T=list(tails), P=0.25)
assert abs(exact["excess"]) < 1e-9 * tails[0]
