"""One call of each public operation, for tests of dtypes, devices and synchronization."""

import numpy as np

import lrdgauss as lg


def build_operation_catalog(case, distribution):
    """Map each operation's name to a function that runs it on `distribution`, giving an array."""
    dim = case.dim
    x = case.draw_points(case.dim)
    x_complete = case.to_backend(x)
    x_missing = case.to_backend(np.where(x > 1, np.nan, x))
    noise = lg.MvNormal(case.to_backend([0, 0]), case.to_backend(np.eye(2)))
    A = case.to_backend(case.draw_normal(2, dim))
    model = lg.LinearGaussian(A, noise)
    operations = {
        "logpdf": lambda: distribution.logpdf(x_complete),
        "observed": lambda: distribution.logpdf(x_missing, x_missing == x_missing),
        "impute": lambda: distribution.impute(x_missing)[1],
        "sample": lambda: distribution.sample(x.shape[:-1], rng=0),
        "variance": lambda: distribution.variance,
        "cov": distribution.cov,
        "marginal": lambda: distribution.marginal([2, 0]).variance,
        "condition": lambda: distribution.condition([2, 0], x_complete[..., :2]).mean,
        "affine": lambda: distribution.affine(A).variance,
        "predict": lambda: model.predict(distribution).variance,
        "joint": lambda: model.joint(distribution).variance,
        "posterior": lambda: model.posterior(distribution, x_complete[..., :2]).mean,
    }
    if isinstance(distribution, lg.Gaussian):
        operations |= {
            "solve": lambda: distribution.solve(x_complete),
            "entropy": distribution.entropy,
            "principal_axes": lambda: distribution.principal_axes(2)[0],
            "kl_divergence": lambda: lg.kl_divergence(distribution, distribution),
        }
    return operations
