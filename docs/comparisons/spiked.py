import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

S, U = np.array([1, 2, 3, 4]), np.full((4, 1), 0.5)
prior = lg.LRDMvNormal(np.zeros(4), 2 * S[:, None] * U, S**2)  # Its core is 1 + 2 ** 2.
posterior = lg.LinearGaussian(U.T / S, lg.MvNormal([0], [[5]])).posterior(prior, [1])

# %% spiked-structure
exact = DERIVATIONS["spiked-structure"].at(S=S, U=U, C=[[5]])
exact.assert_close(precision=prior.precision(), logdet=prior.logdet())

# %% spiked-update
exact = DERIVATIONS["spiked-update"].at(S=S, U=U, C=[[5]], H=[[1]], Psi=[[5]])
exact.assert_close(core=[[2.5]], cov=posterior.cov())

# %% spiked-marginal
Q, T = np.linalg.qr(U[:3])
exact = DERIVATIONS["spiked-marginal"].at(S1=S[:3], Q=Q, T=T, C=[[2.5]])
exact.assert_close(cov=posterior.marginal([0, 1, 2]).cov())

# %% spiked-trace
exact = DERIVATIONS["spiked-trace"].at(S=S, U=U, C=[[2.5]], S_q=S, U_q=U, C_q=[[5]])
exact.assert_close(trace=np.trace(prior.solve(posterior.cov())))
