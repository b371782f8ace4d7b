"""Random distributions of every covariance structure, paired with their exact parameters."""

import dataclasses

import numpy as np

import lrdgauss as lg

from .accuracy import compute_mean_scale
from .exact import ExactGaussian, ExactMixture, evaluate_exact, to_floats

DENSE_KINDS = ("dense",)
# "tiny" has a tiny diagonal, "zero" a zero in the diagonal, and "collinear" collinear factors.
LOW_RANK_KINDS = ("low-rank", "tiny", "zero", "collinear")
# The posterior of a low-rank prior, which is no longer low rank plus diagonal.
SPIKED_KINDS = ("spiked",)
ALL_KINDS = (*DENSE_KINDS, *LOW_RANK_KINDS, *SPIKED_KINDS)
STRUCTURES = ("dense", "zero", "spiked")

# The minimum dimension in which one measurement of a prior of rank 1 has a spiked posterior.
SPIKED_DIM = 7


@dataclasses.dataclass
class GaussianCase:
    """A library Gaussian (`runtime`), its exact moments and, if low-rank, `parameters` F and D."""

    runtime: lg.Gaussian
    exact: ExactGaussian
    parameters: dict
    column_scale: np.ndarray

    @property
    def dim(self):
        return len(self.column_scale)


def get_dim(context, *kinds):
    return SPIKED_DIM if "spiked" in kinds else context.dim


def draw_unit_volume_scale(context):
    """Draw column scales with product 1, so that densities neither overflow nor underflow."""
    column_scale = context.draw_column_scale(get_dim(context, context.kind))
    return column_scale / np.exp(np.log(column_scale).mean())


def make_gaussian(context, kind=None, column_scale=None):
    return make_overlapping_gaussians(context, 1, kind, column_scale)[0]


def make_overlapping_gaussians(context, n_gaussians, kind=None, column_scale=None):
    """Make Gaussians with the same low-variance directions, so they overlap at any severity."""
    kind = kind or context.kind
    if column_scale is None:
        column_scale = context.draw_column_scale(get_dim(context, kind))
    factor, diag = _draw_factor_and_diag(context, kind, len(column_scale))
    factor, diag = factor * column_scale[:, None], diag * column_scale**2
    center = 2 * context.draw_normal(len(column_scale)) * column_scale
    measurement_matrix = context.draw_normal(1, len(column_scale)) / column_scale
    cases = []
    for _ in range(n_gaussians):
        F = factor * context.draw_near_one(factor.shape[1])
        D = diag * context.draw_near_one(len(diag))
        mu = center + F @ context.draw_normal(F.shape[1]) + np.sqrt(D) * context.draw_normal(len(D))
        case = (make_dense if kind == "dense" else make_low_rank)(context, mu, F, D, column_scale)
        cases.append(
            _make_spiked_posterior(context, case, measurement_matrix, center)
            if kind == "spiked"
            else case
        )
    return cases


def make_mixture(context, kind=None, column_scale=None):
    """Return a mixture with unnormalized weights, its `ExactMixture` and its component cases."""
    cases = make_overlapping_gaussians(context, 2, kind, column_scale)
    weights = context.round_to_dtype(context.draw_near_one(2))
    runtime = lg.Mixture(context.to_backend(weights), [case.runtime for case in cases])
    return runtime, ExactMixture(list(weights), [case.exact for case in cases]), cases


def draw_points(context, moments, n_samples=2):
    """Draw samples from the Gaussian `moments`. Their distances are prone to cancellation."""
    cholesky = to_floats(evaluate_exact("cholesky", Sigma=moments.Sigma)["cholesky"])
    return context.round_to_dtype(
        to_floats(moments.mu) + context.draw_normal(n_samples, len(cholesky)) @ cholesky.T
    )


def draw_index_split(context, dim):
    """Draw two disjoint, unsorted lists of coordinates, which omit one coordinate if dim > 2."""
    order = context.rng.permutation(dim).tolist()
    n_first = dim // 2
    return order[:n_first], order[n_first : dim - (dim > 2)]


def draw_observed_mask(context, dim):
    """Draw a mask of shape (3, dim) whose first and last rows are equal."""
    order = context.rng.permutation(dim)
    return np.array([order > 0, order < dim // 2, order > 0])


def partition_arrays(observed, **arrays):
    """Split each array by `observed`: F gives F1 (observed rows) and F2, as in the derivations."""
    masks = {"1": observed, "2": ~observed}
    return {
        name + suffix: value[mask]
        for name, value in arrays.items()
        for suffix, mask in masks.items()
    }


def make_dense(context, mu, F, D, column_scale):
    cov = F @ F.T + np.diag(D)
    mu = context.round_to_dtype(mu)
    cov = context.round_to_dtype((cov + cov.T) / 2)
    return GaussianCase(
        lg.MvNormal(context.to_backend(mu), context.to_backend(cov)),
        ExactGaussian(mu, cov),
        {},
        column_scale,
    )


def make_low_rank(context, mu, F, D, column_scale):
    mu, F, D = map(context.round_to_dtype, (mu, F, D))
    runtime = lg.LRDMvNormal(*map(context.to_backend, (mu, F, D)))
    cov = evaluate_exact("woodbury", F=F, D=D)["cov"]
    return GaussianCase(runtime, ExactGaussian(mu, cov), {"F": F, "D": D}, column_scale)


def _draw_factor_and_diag(context, kind, dim):
    rank = {"spiked": 1, "low-rank": context.rank}.get(kind, max(1, min(context.rank, dim - 1)))
    factor = context.draw_normal(dim, rank)
    diag = context.draw_near_one(dim)
    variance = 1 + np.sum(factor**2, axis=1)
    if kind == "dense":
        diag *= context.get_min_variance("square") * variance
    elif kind == "tiny":
        diag *= context.get_min_variance("root") * variance
    elif kind == "zero":
        diag[context.rng.permutation(dim)[:2]] *= [0, context.get_min_variance("root")][:dim]
    elif kind == "collinear":
        factor = factor[:, :1] / np.sqrt(context.get_min_variance("root")) + factor
    return factor, diag


def _make_spiked_posterior(context, prior, A, center):
    signal_variance = A**2 @ to_floats(prior.exact.mu**2 + np.diagonal(prior.exact.Sigma))
    A = context.round_to_dtype(A)
    N = context.round_to_dtype([context.get_min_variance("root") * signal_variance])
    y = context.round_to_dtype(A @ center)
    b = np.zeros(1)
    model = lg.LinearGaussian(
        context.to_backend(A), lg.MvNormal(context.to_backend(b), context.to_backend(N))
    )
    runtime = model.posterior(prior.runtime, context.to_backend(y))
    assert type(runtime) is lg.Gaussian
    values = prior.exact.evaluate("linear-gaussian-posterior", A=A, Psi=N, b=b, y=y)
    context.assert_close(
        runtime.mean, values["mean"], compute_mean_scale(values["mean"], values["cov"])
    )
    # The rounded mean becomes the exact parameter, as for every other kind of Gaussian.
    return GaussianCase(
        runtime,
        ExactGaussian(context.to_numpy(runtime.mean), values["cov"]),
        {},
        prior.column_scale,
    )
