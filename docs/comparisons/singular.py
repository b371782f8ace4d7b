import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

B = np.array([[1, 0], [1, 2], [0, 1]])
g = lg.MvNormal(np.zeros(3), B @ B.T, allow_singular=True)

# %% singular-density
x = B @ [1, -1]
DERIVATIONS["singular-density"].at(mu=np.zeros(3), B=B, x=x).assert_close(logpdf=g.logpdf(x))

# %% singular-conditional
conditional = g.condition([0], [3])
exact = DERIVATIONS["singular-conditional"].at(
    mu1=[0], F1=B[:1], x1=[3], mu2=[0, 0], F2=B[1:], D2=[0, 0]
)
exact.assert_close(mean=conditional.mean, cov=conditional.cov())
