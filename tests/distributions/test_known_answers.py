"""Small inputs with known answers, each for a class of bug seen in other libraries."""

import numpy as np
import pytest

import lrdgauss as lg

FACTOR = [[1], [2], [1]]


def make_low_rank(backend, factor=FACTOR, diag=1, dtype="float64"):
    parameters = np.zeros(len(factor)), factor, diag
    return lg.LRDMvNormal(*(backend.array(array, dtype) for array in parameters))


def make_dense(backend, cov):
    return lg.MvNormal(backend.array(np.zeros(len(cov))), backend.array(cov))


def assert_close(backend, actual, expected, tolerance=1e-13):
    np.testing.assert_allclose(backend.numpy(actual), expected, rtol=tolerance)


def test_float32_logpdf_with_small_diag(backend):
    actual = make_low_rank(backend, diag=[1e-8, 1, 1], dtype="float32").logpdf([1.3, 2, 0])
    assert_close(backend, actual, -4.626816, 1e-6)


def test_logpdf_with_zero_in_diag(backend):
    assert_close(
        backend, make_low_rank(backend, diag=[0, 1, 1]).logpdf([1, 2, 0]), -3.756815599614018
    )


def test_float32_logpdf_with_collinear_factors(backend):
    actual = make_low_rank(backend, np.full((4, 2), 4096), dtype="float32").logpdf([1, -1, 1, -1])
    assert_close(backend, actual, -15.033241, 1e-6)


def test_logpdf_with_disparate_column_scales(backend):
    assert_close(
        backend, make_dense(backend, np.diag([1e6, 1e-6])).logpdf([1e3, 1e-3]), -2.8378770664093453
    )


def test_asymmetry_at_rounding_level_is_accepted(backend):
    assert_close(backend, make_dense(backend, [[2, 1 + 1e-15], [1, 2]]).cov(), [[2, 1], [1, 2]])


def test_low_rank_conditional_covariance(backend):
    actual = make_low_rank(backend, [[3], [1], [1]]).condition([0], [0]).cov()
    assert_close(backend, actual, [[1.1, 0.1], [0.1, 1.1]])


def test_condition_on_unsorted_indices(backend):
    conditional = make_low_rank(backend).condition([2, 0], [0, 3])
    assert_close(backend, conditional.mean, [2])
    assert_close(backend, conditional.variance, [7 / 3])


def test_logpdf_and_impute_with_missing_value(backend):
    gaussian = make_low_rank(backend)
    x = [1, np.nan, 0]
    assert_close(backend, gaussian.logpdf(x, observed=[True, False, True]), -2.720516544076734)
    imputed, variance = gaussian.impute(x)
    assert_close(backend, imputed, [1, 2 / 3, 0])
    assert_close(backend, variance, [0, 7 / 3, 0])


def test_mixture_conditional_moments(backend):
    components = lg.MvNormal(backend.array([[0, 0], [2, 10]]), np.eye(2).tolist())
    conditional = lg.Mixture([1, 1], components).condition([0], [[1], [100], [1e6]])
    assert_close(backend, conditional.mean, [[5], [10], [10]])
    assert_close(backend, conditional.variance, [[26], [1], [1]])


def test_kl_divergence_to_standard_normal(backend):
    for p in (make_low_rank(backend), make_dense(backend, np.outer(FACTOR, FACTOR) + np.eye(3))):
        for q in (make_dense(backend, np.eye(3)), make_low_rank(backend, np.zeros((3, 0)))):
            assert_close(backend, lg.kl_divergence(p, q), 2.0270449254723433)


@pytest.mark.parametrize("noise", [1e-6, 1e-30, 0])
def test_kl_divergence_to_itself_is_zero(backend, noise):
    gaussian = make_low_rank(backend, [[1.3], [2], [1]], [noise, 1, 1], "float32")
    assert 0 <= backend.numpy(lg.kl_divergence(gaussian, gaussian)) < 1e-12


def test_axes_of_length_one_are_not_squeezed(backend):
    gaussian = make_dense(backend, np.eye(2))
    assert gaussian.logpdf(backend.array([[0, 0]])).shape == (1,)
    with pytest.raises(ValueError, match=r"x must have shape \(..., 2\), got \(2, 1\)"):
        gaussian.logpdf(backend.array([[0], [0]]))


def test_from_factor_model_covariance(backend):
    from_factor_model = lg.LRDMvNormal.from_factor_model
    mean = backend.array([0, 0])
    gaussian = from_factor_model(mean, [[1, 0], [1, 1]], [[4, 1], [1, 2]], 1)
    assert_close(backend, gaussian.cov(), [[5, 5], [5, 9]])
    assert_close(backend, gaussian.affine([0.5, 0.5]).variance, [6])
    assert_close(
        backend,
        from_factor_model(mean, [[1, 0], [1, 1]], [[1, 1], [1, 1]], 1).cov(),
        [[2, 2], [2, 5]],
    )


def test_seeded_draws_are_continuous_in_covariance(backend):
    draws = [
        make_dense(backend, np.diag([1, variance])).sample(3, rng=1) for variance in (0.99, 1.01)
    ]
    np.testing.assert_array_equal(*(backend.numpy(samples)[:, 0] for samples in draws))


def test_ellipse_angle_and_boundary(backend):
    gaussian = make_dense(backend, [[2, 1], [1, 2]])
    ellipse = gaussian.ellipse(0.5)
    assert_close(backend, ellipse.angle, np.pi / 4)
    assert_close(backend, gaussian.squared_mahalanobis(ellipse.boundary(3)), [2 * np.log(2)] * 3)


def test_zero_weight_has_no_effect(backend):
    mixture = lg.Mixture([0, 2], lg.MvNormal(backend.array([[0], [50]]), [[1]]))
    assert_close(backend, mixture.logpdf([0]), -1250 - np.log(2 * np.pi) / 2)
    assert_close(backend, mixture.responsibilities([0]), [0, 1])
    assert backend.numpy(mixture.sample(50, rng=0)).min() > 40
