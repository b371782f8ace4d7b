import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

F, D = np.array([[1, 0], [2, 1], [1, -1], [0, 3]]), np.ones(4)

# %% factor-model
g = lg.LRDMvNormal.from_factor_model(np.zeros(4), F, [[2, 1], [1, 2]], D)
DERIVATIONS["factor-model"].at(L=F, C=[[2, 1], [1, 2]], D=D).assert_close(cov=g.cov())

# %% varimax-angle
rotated = lg.LRDMvNormal(np.zeros(4), F, D).rotate("varimax")
a, b = rotated.factor.T / np.sqrt(rotated.variance)
u, v = a * a - b * b, 2 * a * b
exact = DERIVATIONS["varimax-angle"].at(u=u - u.mean(), v=v - v.mean())
exact.assert_close(sine=0)  # The optimal rotation angle is now zero.
