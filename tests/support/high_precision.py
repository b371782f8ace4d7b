"""Low-rank parameters for which the Woodbury form cancels, and their 90-digit log-density."""

import mpmath
import numpy as np

from tests.support.structures import TOLERANCE

MIN_NOISE_RATIO = {"float64": 1e-14, "float32": 1e-6}
FACTOR_KINDS = ("generic", "triangular", "collinear", "nearly collinear")


@mpmath.workdps(90)
def compute_exact_logpdf(mean, factor, diag, x, n_copies=1):
    """Return the log-density of sample `x`, with it and the parameters tiled `n_copies` times."""
    mean, factor, diag, x = (mpmath.matrix(a.tolist()) for a in (mean, factor, diag, x))
    # The copies share one latent vector. They decompose into their average, which has less noise,
    # and contrasts that are all zero.
    cov = n_copies * factor * factor.T + mpmath.diag(diag)
    cholesky = mpmath.cholesky(cov, tol=0)
    whitened = []
    for i, delta in enumerate(x - mean):
        whitened.append(
            (delta - sum(cholesky[i, j] * w for j, w in enumerate(whitened))) / cholesky[i, i]
        )
    total = n_copies * (sum(w**2 for w in whitened) + len(diag) * mpmath.log(2 * mpmath.pi))
    total += 2 * sum(mpmath.log(cholesky[i, i]) for i in range(len(diag)))
    if n_copies > 1:
        total += (n_copies - 1) * sum(map(mpmath.log, diag))
    return float(-total / 2)


def make_ill_conditioned_case(
    rng, dtype, dim, rank, factor_kind="generic", severity=1.0, small_diag_scale=1.0
):
    """Return `[mean, factor, diag, x]` in `dtype`, with `x` of shape (3, dim).

    The samples are typical, far along the span of `factor`, and outside that span. `severity` runs
    from 0 to 1 and lowers the noise-to-signal ratio from 1 to `MIN_NOISE_RATIO`. One or two
    entries of `diag` are also multiplied by `small_diag_scale`.
    """
    factor = rng.normal(size=(dim, rank))
    if factor_kind == "triangular":
        factor = np.tril(factor)[:, ::-1]
    elif factor_kind != "generic":
        perturbation = (factor_kind == "nearly collinear") * 1e-6 * rng.normal(size=dim)
        factor[:, -1] = factor[:, 0] + perturbation
    diag = (factor**2).sum(1) * MIN_NOISE_RATIO[dtype] ** severity * rng.uniform(1, 2, dim)
    n_small = 1 if "collinear" in factor_kind else min(rank, 2)
    diag[rng.choice(dim, n_small, replace=False)] *= small_diag_scale
    column_scale = 10 ** (rng.uniform(-7, 7, dim) * rng.integers(2))
    mean = rng.normal(size=dim) * rng.choice([1, 1e4])
    x = mean + rng.normal(size=(3, rank)) @ factor.T * [[1], [3], [1]]
    x += rng.normal(size=(3, dim)) * np.sqrt(diag)
    x[2] += rng.normal(size=dim)
    arrays = (
        mean * column_scale,
        factor * column_scale[:, None],
        diag * column_scale**2,
        x * column_scale,
    )
    return [array.astype(dtype) for array in arrays]


def assert_logpdf_close(backend, actual, expected, dim, dtype):
    actual = backend.numpy(actual)
    assert actual.dtype == dtype
    assert np.max(np.abs(actual - expected) / (np.abs(expected) + dim)) < TOLERANCE[dtype]
