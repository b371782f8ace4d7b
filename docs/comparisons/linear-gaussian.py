import numpy as np

import lrdgauss as lg
from derivations import DERIVATIONS

mu, Sigma = np.zeros(2), [[3, 1], [1, 2]]
A, b, Psi, y = [[1, 1]], [0.5], [[0.25]], [3]
prior, sensor = lg.MvNormal(mu, Sigma), lg.LinearGaussian(A, lg.MvNormal(b, Psi))
joint, posterior = sensor.joint(prior), sensor.posterior(prior, y)
model = {"mu": mu, "Sigma": Sigma, "A": A, "b": b, "Psi": Psi}

# %% linear-gaussian-precision
exact = DERIVATIONS["linear-gaussian-precision"].at(**model)
exact.assert_close(precision=joint.precision(), linear_term=joint.solve(joint.mean))

# %% linear-gaussian-joint
DERIVATIONS["linear-gaussian-joint"].at(**model).assert_close(mean=joint.mean, cov=joint.cov())

# %% linear-gaussian-posterior
exact = DERIVATIONS["linear-gaussian-posterior"].at(**model, y=y)
exact.assert_close(
    mean=posterior.mean, cov=posterior.cov(), log_evidence=sensor.predict(prior).logpdf(y)
)

# %% linear-gaussian-root
DERIVATIONS["linear-gaussian-root"].at(**model, y=y).assert_close(
    mean=posterior.mean, cov=posterior.cov()
)

# %% linear-gaussian-correction
exact = DERIVATIONS["linear-gaussian-correction"].at(**model, y=y)
exact.assert_close(mean=posterior.mean, cov=posterior.cov())
