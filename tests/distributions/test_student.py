"""Student-t distributions and their mixtures, against SciPy and closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

import lrdgauss as lg
from tests.support.structures import except_jax, limit_jax_params

RNG = np.random.default_rng(0)
MEAN = RNG.normal(size=5)
FACTOR = RNG.normal(size=(5, 2))
DIAG = RNG.uniform(0.5, 2, 5)
SCALE_MATRIX = FACTOR @ FACTOR.T + np.diag(DIAG)
X = MEAN + 4 * RNG.standard_t(2, size=(60, 5))


def make_student(backend, df=4.0, kind="low-rank", dtype="float64"):
    mean, factor, diag, scale_matrix = (
        backend.array(a, dtype) for a in (MEAN, FACTOR, DIAG, SCALE_MATRIX)
    )
    gaussian = (
        lg.MvNormal(mean, scale_matrix) if kind == "dense" else lg.LRDMvNormal(mean, factor, diag)
    )
    return lg.StudentT(gaussian, df)


def compute_reference_logpdf(x, df, keep=slice(None), shift=0.0):
    return stats.multivariate_t((MEAN + shift)[keep], SCALE_MATRIX[keep][:, keep], df).logpdf(x)


def make_mixture(backend):
    means = backend.array([MEAN, MEAN + 3])
    components = lg.LRDMvNormal(means, backend.array(FACTOR), backend.array(DIAG))
    return lg.Mixture([1, 3], lg.StudentT(components, [3, 9]))


def compute_reference_mixture_logpdf(x, keep=slice(None)):
    return np.logaddexp(
        np.log(0.25) + compute_reference_logpdf(x, 3, keep),
        np.log(0.75) + compute_reference_logpdf(x, 9, keep, 3),
    )


@pytest.mark.parametrize("df", limit_jax_params([0.3, 1, 4.5, 300], 4.5))
@pytest.mark.parametrize("kind", limit_jax_params(["dense", "low-rank"], "low-rank"))
@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 1e-11), ("float32", 1e-5)])
def test_logpdf_and_entropy_match_scipy(backend, df, kind, dtype, rtol):
    student = make_student(backend, df, kind, dtype)
    actual = backend.numpy(student.logpdf(backend.array(X, dtype)))
    assert actual.dtype == dtype
    assert_allclose(actual, compute_reference_logpdf(X, df), rtol=rtol)
    expected = stats.multivariate_t(MEAN, SCALE_MATRIX, df).entropy()
    assert_allclose(backend.numpy(student.entropy()), expected, rtol=max(rtol, 1e-9))


@pytest.mark.parametrize("df", limit_jax_params([1e14, 1e300, np.inf], np.inf))
def test_large_df_matches_gaussian(backend, df):
    student = make_student(backend, df)
    x = backend.array(X[:3])
    for call in (
        lambda distribution: distribution.logpdf(x),
        lambda distribution: distribution.entropy(),
        lambda distribution: distribution.cov(),
        lambda distribution: distribution.quantile(1e-9),
        lambda distribution: distribution.condition([0], x[:, :1]).variance,
        lambda distribution: distribution.ellipse(0.9).radii,
    ):
        assert_allclose(
            backend.numpy(call(student)), backend.numpy(call(student.gaussian)), rtol=1e-9
        )


@pytest.mark.slow_on_jax
def test_conditional_density_is_joint_over_marginal(backend):
    x = backend.array(X)
    for joint, logpdf in (
        (make_student(backend), lambda x, keep: compute_reference_logpdf(x, 4, keep)),
        (make_mixture(backend), compute_reference_mixture_logpdf),
    ):
        expected = logpdf(X, slice(None)) - logpdf(X[:, :3], slice(3))
        single_step = joint.condition([0, 1, 2], x[:, :3])
        sequential = joint.condition([0], x[:, :1]).condition([0, 1], x[:, 1:3])
        for conditional in (single_step, sequential):
            assert_allclose(backend.numpy(conditional.logpdf(x[:, 3:])), expected, rtol=1e-9)
        observed = [True] * 3 + [False] * 2
        assert_allclose(backend.numpy(joint.logpdf(x, observed)), logpdf(X[:, :3], slice(3)))
        imputed, variance = joint.impute(backend.array(np.c_[X[:, :3], np.full((60, 2), np.nan)]))
        assert_allclose(backend.numpy(imputed)[:, 3:], backend.numpy(single_step.mean))
        assert_allclose(backend.numpy(variance)[:, 3:], backend.numpy(single_step.variance))


def test_affine_quantile_and_variance_match_scipy(backend):
    weights = np.array([0.1, 0.2, 0.3, 0.2, 0.2])
    expected = stats.t(4, weights @ MEAN, np.sqrt(weights @ SCALE_MATRIX @ weights))
    portfolio = make_student(backend).affine(weights.tolist())
    assert_allclose(backend.numpy(portfolio.quantile(0.01)), [expected.ppf(0.01)], rtol=1e-8)
    assert_allclose(backend.numpy(portfolio.variance), [expected.var()])


def test_undefined_moments_are_nan_or_infinite(backend):
    student = make_student(backend, [0.5, 1, 1.5, 2, 4])
    mean, variance, cov = map(backend.numpy, (student.mean, student.variance, student.cov()))
    assert_array_equal(mean, [np.full(5, np.nan)] * 2 + [MEAN] * 3)
    assert_allclose(variance[:, 0], [np.nan, np.nan, np.inf, np.inf, 2 * SCALE_MATRIX[0, 0]])
    assert_allclose(cov[2], np.where(np.eye(5), np.inf, np.nan))
    assert_allclose(cov[4], 2 * SCALE_MATRIX)
    assert not np.isfinite(backend.numpy(student.second_moment())[:4]).any()
    for weights, expected in (
        ([0, 0, 0, 0, 1], cov[4]),
        ([0, 0, 1, 0, 1], cov[2]),
        ([1, 0, 0, 0, 1], cov[0]),
    ):
        mixture = lg.Mixture(weights, student)
        assert_allclose(backend.numpy(mixture.cov()), expected)
        assert_allclose(backend.numpy(mixture.variance), np.diag(expected))
        assert np.isnan(backend.numpy(mixture.mean)).all() == bool(weights[0])


def test_mixture_moments_match_quadrature():
    components = [lg.StudentT(lg.MvNormal([0], [[2]]), 5), lg.MvNormal([3], [[1]])]
    mixture = lg.Mixture([1, 2], components)
    mass, first_moment, second_moment = (
        integrate.quad(lambda x, k=k: x**k * mixture.pdf([x]), -np.inf, np.inf)[0] for k in range(3)
    )
    assert_allclose(
        [1, mixture.mean[0], mixture.cov()[0, 0]],
        [mass, first_moment, second_moment - first_moment**2],
        1e-7,
    )
    assert [component.df for component in mixture.components] == [5, np.inf]


@pytest.mark.slow_on_jax
def test_draws_pass_kolmogorov_smirnov_test(backend):
    student = make_student(backend, 3)
    draws = student.sample(20_000, rng=0)
    distances = backend.numpy(student.gaussian.squared_mahalanobis(draws))
    assert stats.kstest(distances / 5, stats.f(5, 3).cdf).pvalue > 1e-3
    for distribution in (
        make_mixture(backend),
        student.condition([0], [[0], [30]]),
        make_mixture(backend).condition([0], [[0], [30]]),
    ):
        probabilities = backend.numpy(distribution.marginal_cdf(distribution.sample(3000, rng=0)))
        assert (stats.kstest(probabilities, "uniform").pvalue > 1e-4).all()


@except_jax
def test_out_does_not_change_the_draws(backend):
    for student in (make_student(backend), make_mixture(backend)):
        out = backend.array(np.zeros((4, 3, 5)))
        assert student.sample(rng=1, out=out) is out
        assert_array_equal(backend.numpy(out), backend.numpy(student.sample((4, 3), rng=1)))


def test_extreme_outlier_is_assigned_to_smallest_df_component():
    mixture = lg.Mixture([1, 1], lg.StudentT(lg.MvNormal([[0], [1]], [[1]]), [2, 3]))
    assert_allclose(mixture.responsibilities([[1e200], [-1e30]]), [[1, 0]] * 2, atol=1e-25)


def test_named_student_round_trips_through_save_and_pickle(tmp_path):
    student = lg.StudentT(lg.MvNormal(pd.Series(MEAN, list("abcde")), SCALE_MATRIX), 4)
    conditional = student.condition(pd.DataFrame({"e": [0.0, 9.0]})).marginal(["c", "a"])
    assert conditional.names == conditional.gaussian.names == ("c", "a")
    mixture = lg.Mixture([1, 2], [conditional, conditional.marginal(["a", "c"])])
    for original in (conditional.to(dtype="float32"), mixture):
        lg.save(original, tmp_path / "t.npz")
        for restored in (lg.load(tmp_path / "t.npz"), pickle.loads(pickle.dumps(original))):
            assert repr(restored) == repr(original)
            assert_array_equal(restored.logpdf([1, 2]), original.logpdf([1, 2]))
    assert_allclose(mixture.logpdf([1, 2]), conditional.logpdf([1, 2]))


@pytest.mark.parametrize("df", [0, -1, np.nan, [3, -np.inf]])
def test_df_must_be_positive(backend, df):
    with pytest.raises(ValueError, match="df must be positive"):
        make_student(backend, df)


def test_operations_without_closed_form_raise():
    normal = lg.MvNormal([0], [[1]])
    student = lg.StudentT(normal, 3)
    model = lg.LinearGaussian([[1]], normal)
    for call in (
        lambda: model.posterior(student, [0]),
        lambda: model.predict(lg.Mixture([1], [student])),
        lambda: lg.LinearGaussian([[1]], student),
        lambda: lg.kl_divergence(normal, student),
        lambda: lg.StudentT(student, 3),
    ):
        with pytest.raises(TypeError, match=r"Student"):
            call()


def compute_outputs(parameters, xp):
    """Concatenate differentiable results of a small mixture built from five `parameters`."""
    mean, noise_variance, df, weight, p = (parameters[k] for k in range(5))
    means = xp.stack([xp.stack([mean + k] * 2) for k in (0, 2)])
    diag = xp.stack([noise_variance] * 2)
    student = lg.StudentT(lg.LRDMvNormal(means, 0 * diag[:, None] + 0.5, diag), df)
    mixture = lg.Mixture(xp.stack([weight, 1 + 0 * weight]), student)
    conditional = mixture.condition([0], [1.5])
    outputs = (
        student.entropy(),
        student.quantile(p)[:, 0],
        student.marginal_cdf([0, 9])[0],
        conditional.variance,
    )
    return xp.concatenate([*outputs, conditional.quantile(p), mixture.logpdf([[1, 2]])])


PARAMETERS = np.array([0.0, 1.3, 3.5, 0.7, 0.05])


@pytest.mark.only("torch")
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is not supported")
def test_student_passes_torch_gradcheck(backend):
    import torch

    parameters = torch.tensor(PARAMETERS, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda a: compute_outputs(a, torch), parameters, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(lambda a: compute_outputs(a, torch), parameters)
    df = torch.tensor(10.0, dtype=torch.float64, requires_grad=True)
    (lg.StudentT(make_student(backend).gaussian, df).sample(10**5, rng=0)[:, 0].var()).backward()
    assert df.grad == pytest.approx(-2 / 64 * SCALE_MATRIX[0, 0], rel=0.1)


@pytest.mark.slow_on_jax
@pytest.mark.only("jax")
def test_jitted_jacobian_matches_finite_differences(backend):
    import jax

    steps = 1e-6 * np.eye(5)
    differences = [
        compute_outputs(PARAMETERS + h, np) - compute_outputs(PARAMETERS - h, np) for h in steps
    ]
    expected = np.transpose(differences) / 2e-6
    actual = jax.jit(jax.jacfwd(lambda a: compute_outputs(a, jax.numpy)))(backend.array(PARAMETERS))
    assert_allclose(actual, expected, atol=1e-7)


@pytest.mark.only("jax")
def test_student_logpdf_under_jit_and_vmap(backend):
    import jax

    batch = make_mixture(backend)._components
    logpdf = jax.jit(jax.vmap(lambda student: student.logpdf(X[0].tolist())))
    assert_allclose(
        logpdf(lg.StudentT(lg.MvNormal(batch.mean, batch.gaussian.cov()), 3))[0],
        compute_reference_logpdf(X[0], 3),
    )


def test_normalizer_is_accurate_in_high_dimension():
    for df in (1e-3, 1, 19.5, 1e3):
        student = lg.StudentT(lg.LRDMvNormal(np.zeros(1000), np.zeros((1000, 0)), 1), df)
        expected = (
            special.gammaln(df / 2 + 500) - special.gammaln(df / 2) - 500 * np.log(df * np.pi)
        )
        assert student.logpdf(np.zeros(1000)) == pytest.approx(expected, rel=1e-13)
