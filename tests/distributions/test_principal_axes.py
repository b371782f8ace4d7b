"""Leading eigenpairs in dimensions too large for the dense code path."""

import numpy as np
import pytest

import lrdgauss as lg
from tests.support.reference_distributions import ReferenceGaussian
from tests.support.structures import Case, except_jax, limit_jax_params

DIM, N_AXES = 150, 5


def assert_principal_axes_match(case, gaussian, cov):
    variances, axes = gaussian.principal_axes(N_AXES)
    expected = np.linalg.eigvalsh(cov)[..., : -N_AXES - 1 : -1]
    case.assert_close(variances / case.to_backend(expected), np.ones(expected.shape))
    case.assert_close(
        case.to_backend(cov) @ axes - axes * variances[..., None, :], np.zeros(axes.shape)
    )
    case.assert_close(
        axes.mT @ axes, np.broadcast_to(np.eye(N_AXES), (*cov.shape[:-2], N_AXES, N_AXES))
    )
    axes = case.backend.numpy(axes)
    assert (axes.max(axis=-2) >= -axes.min(axis=-2)).all()


@pytest.mark.parametrize(
    "diagonal", ["distinct", "tied", "three values", "nearly tied", "dominant"]
)
@pytest.mark.parametrize("rank", limit_jax_params([0, 2, 8], 2))
def test_low_rank_principal_axes_match_eigendecomposition(backend, rank, diagonal):
    case = Case(backend)
    factor = case.draw_normal(DIM, rank)
    uniform = case.rng.random(DIM)
    diag = {
        "distinct": uniform,
        "tied": np.ones(DIM),
        "three values": 1 + np.floor(3 * uniform),
        "nearly tied": 1 + 1e-7 * uniform,
        "dominant": 1e3 * (1 + uniform),
    }[diagonal]
    gaussian = lg.LRDMvNormal(
        case.to_backend(np.zeros(DIM)), case.to_backend(factor), case.to_backend(diag)
    )
    assert_principal_axes_match(case, gaussian, factor @ factor.T + np.diag(diag))


@except_jax
@pytest.mark.parametrize("kind", ["cov", "zero_diag", "posterior", "joint"])
@pytest.mark.parametrize("batch", [(), (2,), (0,)])
def test_principal_axes_of_other_structures_and_batches(backend, kind, batch):
    case = Case(backend, dim=DIM, layout=((), batch, ()))
    gaussian, reference = case.build_distribution(kind)
    assert_principal_axes_match(case, gaussian, reference.cov)


@except_jax
@pytest.mark.parametrize("dim", [30, 129])
@pytest.mark.parametrize("scales", [[1e7], [1e14], [1e12, 1e6, 1e6]], ids=str)
@pytest.mark.parametrize("kind", ["scaled columns", "scaled factor", "dense"])
def test_small_eigenvalues_are_accurate_beside_large_ones(backend, dim, scales, kind):
    """As `scales` grow, the other eigenvalues tend to those given the scaled coordinates."""
    case = Case(backend)
    factor = case.draw_normal(dim, 4)
    diag = 1 + case.rng.random(dim)
    scaled_indices = [20, 7, 11][: len(scales)]
    if kind == "scaled factor":
        diag[scaled_indices] = 0
    other_indices = np.delete(np.arange(dim), scaled_indices)
    reference = ReferenceGaussian(np.zeros(dim), factor @ factor.T + np.diag(diag))
    expected = np.linalg.eigvalsh(
        reference.condition(scaled_indices, np.zeros(len(scaled_indices)), other_indices).cov
    )[:-5:-1]
    factor[scaled_indices] *= np.array(scales)[:, None]
    diag[scaled_indices] = diag[scaled_indices] * np.square(scales) + 1
    gaussian = lg.LRDMvNormal(
        case.to_backend(np.zeros(dim)), case.to_backend(factor), case.to_backend(diag)
    )
    gaussian = lg.MvNormal(gaussian.mean, gaussian.cov()) if kind == "dense" else gaussian
    variances = backend.numpy(gaussian.principal_axes(len(scaled_indices) + 4)[0])
    np.testing.assert_allclose(variances[len(scaled_indices) :], expected, rtol=1e-9)


@except_jax
def test_leading_eigenvalue_accounts_for_diag(backend):
    case = Case(backend)
    factor = np.zeros((DIM, 2))
    diag = np.zeros(DIM) + 0.01
    factor[2:, 0], factor[:2, 1], diag[0] = (100.51 / (DIM - 2)) ** 0.5, 50**0.5, 1.028
    gaussian = lg.LRDMvNormal(
        case.to_backend(np.zeros(DIM)), case.to_backend(factor), case.to_backend(diag)
    )
    expected = np.linalg.eigvalsh(factor @ factor.T + np.diag(diag))[-1:]
    case.assert_close(gaussian.principal_axes(1)[0], expected)
