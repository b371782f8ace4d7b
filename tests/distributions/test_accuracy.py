"""The documented accuracy of the low-rank density, on every code path that computes it."""

import numpy as np
import pytest

import lrdgauss as lg
from tests.support.high_precision import (
    FACTOR_KINDS,
    assert_logpdf_close,
    compute_exact_logpdf,
    make_ill_conditioned_case,
)
from tests.support.structures import TOLERANCE, except_jax

parametrize_dtypes = pytest.mark.parametrize("dtype", TOLERANCE)


@parametrize_dtypes
@pytest.mark.parametrize("small_diag_scale", [1, 1e-12, 0])
@pytest.mark.parametrize("factor_kind", FACTOR_KINDS)
def test_logpdf_is_accurate_with_and_without_missing_values(
    backend, dtype, factor_kind, small_diag_scale
):
    rng = np.random.default_rng(0)
    for severity in (0, 0.25, 0.5, 0.75, 1):
        if backend.name == "jax":
            dim, rank = 7, 3
        else:
            dim, rank = rng.choice([(7, 3), (12, 2), (4, 6), (5, 1)])
        mean, factor, diag, x = make_ill_conditioned_case(
            rng, dtype, dim, rank, factor_kind, severity, small_diag_scale
        )
        gaussian = lg.LRDMvNormal(*(backend.array(array, dtype) for array in (mean, factor, diag)))
        samples = backend.array(x, dtype)
        assert_logpdf_close(
            backend,
            gaussian.logpdf(samples),
            [compute_exact_logpdf(mean, factor, diag, row) for row in x],
            dim,
            dtype,
        )
        masks = np.array([rng.permutation(dim) >= n_missing for n_missing in (1, 2, dim - 1)])
        expected = [
            compute_exact_logpdf(mean[mask], factor[mask], diag[mask], x[i, mask])
            for i, mask in enumerate(masks)
        ]
        assert_logpdf_close(
            backend, gaussian.logpdf(samples, backend.array(masks, bool)), expected, dim, dtype
        )


@parametrize_dtypes
@pytest.mark.parametrize(
    ("n_copies", "n_repeats"), [(1, 15_000), (2_000, 8)], ids=["many samples", "many features"]
)
def test_logpdf_is_accurate_across_row_blocks_and_column_tiles(backend, dtype, n_copies, n_repeats):
    rng = np.random.default_rng(1)
    for severity in (0, 0.25, 0.5, 1):
        mean, factor, diag, x = make_ill_conditioned_case(rng, dtype, 7, 3, severity=severity)
        expected = np.tile(
            [compute_exact_logpdf(mean, factor, diag, row, n_copies) for row in x], n_repeats
        )
        parameters = (
            np.tile(mean, n_copies),
            np.tile(factor, (n_copies, 1)),
            np.tile(diag, n_copies),
        )
        gaussian = lg.LRDMvNormal(*(backend.array(array, dtype) for array in parameters))
        samples = backend.array(np.tile(x, (n_repeats, n_copies)), dtype)
        assert_logpdf_close(backend, gaussian.logpdf(samples), expected, gaussian.dim, dtype)
        # JAX would compile once for each batch size.
        if severity == 1 and backend.name != "jax":
            assert_logpdf_close(
                backend,
                gaussian.logpdf(samples, [True] * gaussian.dim),
                expected,
                gaussian.dim,
                dtype,
            )


@parametrize_dtypes
def test_logpdf_is_accurate_for_one_long_periodic_sample(backend, dtype):
    """Identical rounding errors along a row accumulate, whereas random ones would cancel."""
    rng = np.random.default_rng(1)
    n_copies = 30_000
    for severity in (0, 0.15, 0.25, 0.35, 0.5):
        mean, factor, diag, x = make_ill_conditioned_case(rng, dtype, 7, 3, severity=severity)
        parameters = (
            np.tile(mean, n_copies),
            np.tile(factor, (n_copies, 1)),
            np.tile(diag, n_copies),
        )
        gaussian = lg.LRDMvNormal(*(backend.array(array, dtype) for array in parameters))
        for row in x:
            actual = gaussian.logpdf(backend.array(np.tile(row, n_copies), dtype))
            assert_logpdf_close(
                backend,
                actual,
                compute_exact_logpdf(mean, factor, diag, row, n_copies),
                gaussian.dim,
                dtype,
            )


@parametrize_dtypes
@pytest.mark.parametrize("separation", [0, 3, 30, 1e3, 1e6])
def test_logpdf_is_accurate_for_batch_with_shared_samples(backend, dtype, separation):
    rng = np.random.default_rng(2)
    for severity in (0, 0.25, 1):
        mean, factor, diag, x = make_ill_conditioned_case(rng, dtype, 7, 3, severity=severity)
        means = np.stack([mean, mean + separation * np.abs(factor[:, 0])])
        parameters = means, np.stack([factor, factor]), diag
        gaussian = lg.LRDMvNormal(*(backend.array(array, dtype) for array in parameters))
        expected = [
            [compute_exact_logpdf(center, factor, diag, row) for center in means] for row in x
        ]
        assert_logpdf_close(
            backend, gaussian.logpdf(backend.array(x[:, None], dtype)), expected, 7, dtype
        )


@except_jax
@pytest.mark.parametrize("rank", [1, 4, 48])
@pytest.mark.parametrize(
    ("dtype", "dim"), [("float64", 100_000), ("float32", 500), ("float32", 5000)]
)
def test_logpdf_is_accurate_for_equal_loadings(backend, dtype, dim, rank):
    """With equal loadings, a sample splits into parts parallel and orthogonal to the factors."""
    loading, noise = np.array([0.3, 0.07], dtype).astype(float)
    parameters = np.zeros(dim), np.full((dim, rank), loading), np.full(dim, noise)
    gaussian = lg.LRDMvNormal(*(backend.array(array, dtype) for array in parameters))
    z = np.geomspace(0.1, 1000, 60)
    pairs = np.column_stack([z, z + noise**0.5]).astype(dtype).astype(float)
    parallel_variance = noise + dim * rank * loading**2
    squared_distance = dim * (pairs.mean(1) ** 2 / parallel_variance + pairs.var(1) / noise)
    expected = (
        -(squared_distance + dim * np.log(2 * np.pi * noise) + np.log(parallel_variance / noise))
        / 2
    )
    x = backend.array(np.tile(pairs, dim // 2), dtype)
    assert_logpdf_close(backend, gaussian.logpdf(x), expected, dim, dtype)
    for row_slice in (
        slice(start, start + n_rows) for start in range(0, 60, 4) for n_rows in (1, 4)
    ):
        assert_logpdf_close(
            backend, gaussian.logpdf(x[row_slice, :]), expected[row_slice], dim, dtype
        )
