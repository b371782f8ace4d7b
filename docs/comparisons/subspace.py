import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

X = lg.LRDMvNormal(np.zeros(4), [[1], [2], [1], [-3]], 1).sample(500, rng=0)
S = np.cov(X.T, bias=True)

# %% pca-mixture
[g] = lg.PCAEM(1, 1, shrinkage=0, random_state=0).fit(X).mixture_.components
eigenvalues, eigenvectors = np.linalg.eigh(S)
exact = DERIVATIONS["pca-mixture"].at(P=eigenvectors[:, -1:], C=[eigenvalues[-1:]], S=S, D=g.diag)
exact.assert_close(1e-6, cov=g.cov(), residual_variance=g.diag)
