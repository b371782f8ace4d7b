import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

mu, Sigma, x = np.array([1, 2]), np.array([[3, 1], [1, 2]]), np.array([0, 4])
g = lg.MvNormal(mu, Sigma)
t = lg.StudentT(g, df=6)

# %% student-density
DERIVATIONS["student-density"].at(mu=mu, Sigma=Sigma, nu=6, x=x).assert_close(logpdf=t.logpdf(x))

# %% student-conditional
conditional = t.condition([0], x[:1])
exact = DERIVATIONS["student-conditional"].at(
    nu=6, d1=1, q1=g.marginal([0]).squared_mahalanobis(x[:1])
)
exact.assert_close(df=conditional.df, scale=conditional.scale)

# %% student-moments
DERIVATIONS["student-moments"].at(k=2).assert_close(inflation=t.variance[0] / g.variance[0])

# %% student-entropy
radius = np.sqrt(g.squared_mahalanobis(t.ellipse(0.9).boundary()[0]))
exact = DERIVATIONS["student-entropy"].at(Sigma=Sigma, nu=6, d=2, rho=radius)
exact.assert_close(entropy=t.entropy(), probability=0.9)

# %% student-tail
lower_limit = mu - 2 * np.sqrt(g.variance)
exact = DERIVATIONS["student-tail"].at(nu=6, z=2)
exact.assert_close(
    tail=t.marginal_cdf(lower_limit)[0], gaussian_tail=g.marginal_cdf(lower_limit)[0]
)

# %% coordinate-quantile
components = [t, lg.StudentT(g.affine(np.eye(2), [5, 5]), df=6)]
point = lg.Mixture([1, 3], components).quantile(0.05)
exact = DERIVATIONS["coordinate-quantile"].at(
    omega=[1, 3], F=[component.marginal_cdf(point)[0] for component in components]
)
exact.assert_close(cdf=0.05)

# %% student-weights
X = t.sample(300, rng=0)
[fitted] = lg.EM(df=6, shrinkage=0, tol=1e-13).fit(X).mixture_.components
u = (6 + 2) / (6 + fitted.gaussian.squared_mahalanobis(X))
exact = DERIVATIONS["student-weights"].at(gamma=np.ones(300), u=u)
exact.assert_close(1e-5, size=1)  # At the optimum.
