import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

mu, F, D = np.array([0, 1, 2]), np.array([[1, 0], [2, 1], [1, -1]]), np.array([1, 2, 0.5])
p, q = lg.LRDMvNormal(mu, F, D), lg.LRDMvNormal(-mu, F[:, :1], 2 * D)

# %% entropy
DERIVATIONS["entropy"].at(Sigma=p.cov()).assert_close(entropy=p.entropy())

# %% kl-divergence
exact = DERIVATIONS["kl-divergence"].at(mu_p=p.mean, Sigma_p=p.cov(), mu_q=q.mean, Sigma_q=q.cov())
exact.assert_close(kl=lg.kl_divergence(p, q))

# %% low-rank-entropy
DERIVATIONS["low-rank-entropy"].at(F=F, D=D).assert_close(entropy=p.entropy())

# %% low-rank-kl
exact = DERIVATIONS["low-rank-kl"].at(mu_p=mu, F_p=F, D_p=D, mu_q=q.mean, F_q=q.factor, D_q=q.diag)
exact.assert_close(low_rank_form=lg.kl_divergence(p, q))
