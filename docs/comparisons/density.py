import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

mu, Sigma, x = np.array([1, 2]), np.array([[3, 1], [1, 2]]), np.array([0, 4])
g = lg.MvNormal(mu, Sigma)

# %% independent-normals
exact = DERIVATIONS["independent-normals"].at(
    mu1=[1], mu2=[2], Sigma1=[[3]], Sigma2=[[2]], x1=[0], x2=[4]
)
exact.assert_close(logpdf=lg.MvNormal([1], [[3]]).logpdf([0]) + lg.MvNormal([2], [[2]]).logpdf([4]))

# %% normalising-constant
exact = DERIVATIONS["normalising-constant"].at(mu=mu, Sigma=Sigma, x=x)
exact.assert_close(logpdf=g.logpdf(x), squared_mahalanobis=g.squared_mahalanobis(x))

# %% mode
DERIVATIONS["mode"].at(mu=mu, Sigma=Sigma).assert_close(mode=g.mean, peak=g.logpdf(g.mean))

# %% moments
exact = DERIVATIONS["moments"].at(mu=mu, Sigma=Sigma)
exact.assert_close(second_moment=g.second_moment())
exact.assert_close(0.02, cov=np.cov(g.sample(100_000, rng=0).T))

# %% uncorrelated-dependent
t = lg.MvNormal([0], [[1]]).sample(100_000, rng=0)[:, 0]
assert abs(np.corrcoef(t, t**2 - 1)[0, 1]) < 0.03

# %% ellipse-probability
radius = np.sqrt(g.squared_mahalanobis(g.ellipse(0.95).boundary()[0]))
exact = DERIVATIONS["ellipse-probability"].at(rho=radius, P=0.95)
exact.assert_close(probability=0.95, squared_radius=radius**2)

# %% ellipsoid-probability
radius = lg.MvNormal(np.zeros(4), np.eye(4)).ellipse(0.95).radii[0]
DERIVATIONS["ellipsoid-probability"].at(rho=radius).assert_close(probability=0.95)
