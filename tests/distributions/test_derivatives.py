"""First and second derivatives in both modes, against finite differences of the dense formulas.

Every parameter and sample is perturbed along a random direction. The dense formulas stay smooth
where that leaves the valid parameter set, as it does at a zero in the diagonal or a zero weight.
"""

import importlib
import types
from operator import attrgetter

import numpy as np
import pytest

import lrdgauss as lg
from tests.support import reference_distributions
from tests.support.derivatives import check_derivatives
from tests.support.reference_distributions import ReferenceGaussian, ReferenceMixture

pytestmark = [
    pytest.mark.only("torch", "jax"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is not supported"),
]
only_torch = pytest.mark.only("torch")

GIVEN = [2, 0]
OBSERVED = np.arange(40).reshape(2, 20) % 7 % 3 != 1


def parametrize_with_jax_subset(values, *jax_values):
    """Parametrize over `values` on torch, but only over `jax_values` on JAX, which is slow."""
    return [
        pytest.param(value, marks=() if value in jax_values else only_torch) for value in values
    ]


def make_perturbations(backend, seed=0, **origins):
    """Return two functions from t to `origins` + t × direction: on `backend`, and in NumPy."""
    rng = np.random.default_rng(seed)
    directions = {name: 0.3 * rng.normal(size=np.shape(origin)) for name, origin in origins.items()}

    def make_line(to_array):
        return lambda t: types.SimpleNamespace(
            **{
                name: to_array(origin) + t * to_array(directions[name])
                for name, origin in origins.items()
            }
        )

    return make_line(backend.array), make_line(np.asarray)


def make_low_rank_reference(params):
    return ReferenceGaussian(
        params.mean,
        params.factor @ params.factor.mT + params.diag[..., None] * np.eye(params.diag.shape[-1]),
    )


def evaluate_operations(backend, distribution, x, is_reduced=False):
    """Evaluate each operation on `x` of shape (2, dim), or only a few if `is_reduced`."""
    observed = backend.array(OBSERVED[:, : distribution.dim], bool)
    conditional = distribution.condition(GIVEN, x[:, :2])
    results = {
        "logpdf": distribution.logpdf(x),
        "mean": distribution.mean,
        "variance": distribution.variance,
    }
    results |= {"conditional mean": conditional.mean, "conditional": conditional.logpdf(x[:, 2:])}
    if is_reduced:
        return results
    imputed, imputed_variance = distribution.impute(backend.xp.where(observed, x, np.nan))
    results |= {
        "cov": distribution.cov(),
        "observed": distribution.logpdf(x, observed),
        "imputed": imputed,
        "imputed variance": imputed_variance,
    }
    results |= {"marginal": distribution.marginal(slice(1, None)).logpdf(x[:, 1:])}
    results |= {
        "small marginal": distribution.marginal([1, 0]).cov(),
        "affine": distribution.affine(x).cov(),
    }
    results |= {"conditional cov": conditional.cov()}
    if isinstance(distribution, lg.Mixture):
        return results | {
            "weights": distribution.weights,
            "responsibilities": distribution.responsibilities(x),
        }
    other = lg.LRDMvNormal(x[0], x.mT, 1)
    results |= {
        "entropy": distribution.entropy(),
        "solve": distribution.solve(x),
        "precision": distribution.precision(),
    }
    results |= {
        "forward kl": lg.kl_divergence(distribution, other),
        "reverse kl": lg.kl_divergence(other, distribution),
    }
    return results | {
        "cholesky": distribution.cholesky(),
        "mixture logpdf": lg.Mixture([1, 2], [distribution, other]).logpdf(x),
    }


def evaluate_reference_operations(reference, x, is_reduced=False):
    """Evaluate the operations of `evaluate_operations` with the dense `reference`."""
    dim = x.shape[-1]
    conditional = reference.condition(GIVEN, x[:, :2], [1, *range(3, dim)])
    results = {
        "logpdf": reference.logpdf(x),
        "mean": reference.mean,
        "variance": reference_distributions.get_variance(reference),
    }
    results |= {"conditional mean": conditional.mean, "conditional": conditional.logpdf(x[:, 2:])}
    if is_reduced:
        return results
    missing_results = reference_distributions.evaluate_with_missing(reference, x, OBSERVED[:, :dim])
    results |= {
        "cov": reference.cov,
        **dict(zip(["observed", "imputed", "imputed variance"], missing_results, strict=True)),
    }
    results |= {"marginal": reference.marginal(np.arange(1, dim)).logpdf(x[:, 1:])}
    results |= {"small marginal": reference.marginal([1, 0]).cov}
    results |= {"affine": reference.affine(x, np.zeros(2)).cov, "conditional cov": conditional.cov}
    if isinstance(reference, ReferenceMixture):
        return results | {
            "weights": reference.weights,
            "responsibilities": reference.responsibilities(x),
        }
    other = ReferenceGaussian(x[0], x.T @ x + np.eye(dim))
    results |= {"entropy": np.linalg.slogdet(2 * np.pi * np.e * reference.cov)[1] / 2}
    results |= {"solve": reference.solve(x), "precision": np.linalg.inv(reference.cov)}
    results |= {
        "forward kl": reference.kl_divergence(other),
        "reverse kl": other.kl_divergence(reference),
    }
    results |= {"cholesky": np.linalg.cholesky(reference.cov)}
    return results | {
        "mixture logpdf": np.logaddexp(reference.logpdf(x), other.logpdf(x) + np.log(2)) - np.log(3)
    }


def draw_parameters(dim, rank, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"mean": dim, "factor": (dim, rank), "x": (2, dim)}
    origins = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    origins["factor"][:rank] = 2 * np.eye(rank) + origins["factor"][:rank] / 4  # Σ is invertible.
    return origins | {"diag": rng.uniform(0.5, 2, dim)}


LOW_RANK_VARIANTS = {
    "generic": lambda params: params,
    "zero factor": lambda params: params | {"factor": 0 * params["factor"]},
    "collinear": lambda params: params | {"factor": params["factor"][:, [0, 0]]},
    "small entry": lambda params: params | {"diag": params["diag"] * [1e-6, 1, 1, 1, 1]},
    "tiny entries": lambda params: params | {"diag": params["diag"] * [1e-13, 1e-25, 1, 1, 1]},
    "zero entry": lambda params: params | {"diag": params["diag"] * [0, 1, 1, 1, 1]},
    "zero entries": lambda params: params | {"diag": params["diag"] * [0, 0, 1, 1, 1]},
}


@pytest.mark.parametrize("variant", parametrize_with_jax_subset(LOW_RANK_VARIANTS, "zero entry"))
def test_low_rank_derivatives(backend, variant):
    perturb, perturb_reference = make_perturbations(
        backend, **LOW_RANK_VARIANTS[variant](draw_parameters(5, 2))
    )
    is_reduced = backend.name == "jax"

    def compute_actual(t):
        params = perturb(t)
        gaussian = lg.LRDMvNormal(params.mean, params.factor, params.diag)
        latent = gaussian.latent(params.x)
        return evaluate_operations(backend, gaussian, params.x, is_reduced) | {
            "latent mean": latent.mean,
            "latent cov": latent.cov()[0],
        }

    def compute_expected(t):
        params = perturb_reference(t)
        gain = make_low_rank_reference(params).solve(params.factor.T)
        latent = {
            "latent mean": (params.x - params.mean) @ gain.T,
            "latent cov": np.eye(2) - gain @ params.factor,
        }
        return (
            evaluate_reference_operations(make_low_rank_reference(params), params.x, is_reduced)
            | latent
        )

    check_derivatives(backend, compute_actual, compute_expected)


@only_torch
@pytest.mark.parametrize("name", ["generic", "zero entries"])
@pytest.mark.parametrize("argument_name", ["mean", "factor", "diag", "x"])
def test_derivatives_with_respect_to_single_argument(backend, name, argument_name):
    origins = LOW_RANK_VARIANTS[name](draw_parameters(5, 2))
    perturb, perturb_reference = make_perturbations(
        backend, **{argument_name: origins.pop(argument_name)}
    )
    fixed = {name: backend.array(origin) for name, origin in origins.items()}

    def compute_actual(t):
        params = types.SimpleNamespace(**fixed, **vars(perturb(t)))
        return evaluate_operations(
            backend, lg.LRDMvNormal(params.mean, params.factor, params.diag), params.x
        )

    def compute_expected(t):
        params = types.SimpleNamespace(**origins, **vars(perturb_reference(t)))
        return evaluate_reference_operations(make_low_rank_reference(params), params.x)

    check_derivatives(backend, compute_actual, compute_expected)


@pytest.mark.parametrize(
    "constructor",
    parametrize_with_jax_subset(
        ["cov", "precision", "factor model", "singular factors"], "singular factors"
    ),
)
def test_derivatives_through_other_constructors(backend, constructor):
    factor_cov = np.ones((2, 2)) + (constructor != "singular factors") * np.eye(2)
    perturb, perturb_reference = make_perturbations(
        backend, **draw_parameters(5, 2), factor_cov=factor_cov
    )
    is_reduced = backend.name == "jax"

    def compute_actual(t):
        params = perturb(t)
        symmetric = params.factor_cov + params.factor_cov.mT
        cov = params.factor @ symmetric @ params.factor.mT + backend.xp.diag(params.diag)
        if constructor == "cov":
            gaussian = lg.MvNormal(params.mean, cov)
        elif constructor == "precision":
            gaussian = lg.MvNormal.from_precision(params.mean, backend.xp.linalg.inv(cov))
        else:
            gaussian = lg.LRDMvNormal.from_factor_model(
                params.mean, params.factor, symmetric, params.diag
            )
        return evaluate_operations(backend, gaussian, params.x, is_reduced)

    def compute_expected(t):
        params = perturb_reference(t)
        symmetric = params.factor_cov + params.factor_cov.T
        cov = params.factor @ symmetric @ params.factor.T + np.diag(params.diag)
        return evaluate_reference_operations(
            ReferenceGaussian(params.mean, cov), params.x, is_reduced
        )

    check_derivatives(backend, compute_actual, compute_expected)


MEASUREMENT_VARIANTS = {
    "generic": lambda params: params,
    "zero factor": lambda params: params | {"factor": 0 * params["factor"]},
    "equal rows": lambda params: params | {"A": params["A"][[0, 0]]},
    "zero row": lambda params: params | {"A": params["A"] * [[0], [1]]},
    "row along the factor": lambda params: (
        params | {"A": np.stack([params["factor"][:, 0] / params["diag"], params["A"][1]])}
    ),
    "zero entry": lambda params: (
        params | {"diag": params["diag"] * (np.arange(len(params["diag"])) > 0)}
    ),
    "zero noise": lambda params: (
        params | {"noise_diag": params["noise_diag"] * (np.arange(len(params["noise_diag"])) > 0)}
    ),
}


def check_measurement_derivatives(backend, variant, operation, dim, n_measurements):
    """Check the derivatives of a LinearGaussian `operation` on `MEASUREMENT_VARIANTS[variant]`."""
    rng = np.random.default_rng(1)
    origins = draw_parameters(dim, 1) | {
        "A": rng.normal(size=(n_measurements, dim)) / 2,
        "y": rng.normal(size=n_measurements),
    }
    origins |= {
        "noise_diag": rng.uniform(1, 2, n_measurements),
        "noise_factor": 1 + rng.random((n_measurements, 1)),
    }
    output_dim = {"predict": n_measurements, "joint": dim + n_measurements}.get(operation, dim)
    perturb, perturb_reference = make_perturbations(
        backend, **MEASUREMENT_VARIANTS[variant](origins | {"x": rng.normal(size=(2, output_dim))})
    )
    is_reduced = backend.name == "jax"

    def compute_actual(t):
        params = perturb(t)
        model = lg.LinearGaussian(
            params.A, lg.LRDMvNormal(0 * params.y, params.noise_factor, params.noise_diag)
        )
        gaussian = lg.LRDMvNormal(params.mean, params.factor, params.diag)
        for _ in range({"posterior": 1, "two posteriors": 2}.get(operation, 0)):
            gaussian = model.posterior(gaussian, params.y)
        if operation in ("predict", "joint"):
            gaussian = getattr(model, operation)(gaussian)
        if is_reduced:
            return {
                "logpdf": gaussian.logpdf(params.x),
                "mean": gaussian.mean,
                "variance": gaussian.variance,
            }
        return evaluate_operations(backend, gaussian, params.x)

    def compute_expected(t):
        params = perturb_reference(t)
        gaussian = make_low_rank_reference(params)
        noise = ReferenceGaussian(
            0 * params.y, params.noise_factor @ params.noise_factor.T + np.diag(params.noise_diag)
        )
        for _ in range({"posterior": 1, "two posteriors": 2}.get(operation, 0)):
            gaussian = gaussian.joint(params.A, noise).condition(
                dim + np.arange(n_measurements), params.y, np.arange(dim)
            )
        if operation in ("predict", "joint"):
            gaussian = gaussian.joint(params.A, noise).marginal(
                np.arange(dim + n_measurements)[-output_dim:]
            )
        results = evaluate_reference_operations(gaussian, params.x)
        if is_reduced:
            return {variant: results[variant] for variant in ("logpdf", "mean", "variance")}
        return results

    check_derivatives(backend, compute_actual, compute_expected)


@pytest.mark.parametrize(
    "variant", parametrize_with_jax_subset(MEASUREMENT_VARIANTS, "zero factor")
)
def test_compact_posterior_derivatives(backend, variant):
    check_measurement_derivatives(backend, variant, "posterior", 12, 2)


@only_torch
@pytest.mark.parametrize("variant", ["zero factor", "zero entry", "zero noise"])
@pytest.mark.parametrize(
    ("operation", "dim", "n_measurements"),
    [
        ("two posteriors", 16, 2),
        ("joint", 12, 2),
        ("joint", 3, 7),
        ("joint", 3, 2),
        ("predict", 2, 7),
        ("predict", 12, 3),
        ("posterior", 3, 7),
    ],
)
def test_linear_gaussian_derivatives(backend, variant, operation, dim, n_measurements):
    check_measurement_derivatives(backend, variant, operation, dim, n_measurements)


@only_torch
def test_entropy_gradient_after_precise_measurement(backend):
    """The entropy is the prior's minus ½ log(1 + aᵀΣa / n), and aᵀΣa = (Σᵢ fᵢ)² + 12 for ones."""
    factor = backend.array(np.ones((12, 1))).requires_grad_()
    noise = backend.array([1e-14]).requires_grad_()
    model = lg.LinearGaussian(np.ones((1, 12)).tolist(), lg.MvNormal([0], noise[None]))
    model.posterior(lg.LRDMvNormal([0] * 12, factor, 1), [0]).entropy().backward()
    np.testing.assert_allclose(factor.grad, 1 / 13 - 12 / 156, atol=1e-12)
    np.testing.assert_allclose(noise.grad, 0.5e14, rtol=1e-9)


class SignedWeightMixture(ReferenceMixture):
    """A reference mixture with complex log-weights, so that a weight can cross zero smoothly."""

    @property
    def weights(self):
        log_weights = self.log_weights + np.zeros(self.components.mean.shape[:-1])
        return np.exp(log_weights).real / np.exp(log_weights).real.sum(-1, keepdims=True)

    def _compute_log_joint(self, x):
        return np.log(self.weights + 0j) + self.components.logpdf(x[..., None, :])

    def logpdf(self, x):
        return np.log(np.exp(self._compute_log_joint(x)).real.sum(-1))

    def responsibilities(self, x):
        return np.exp(self._compute_log_joint(x) - self.logpdf(x)[..., None]).real


@pytest.mark.parametrize("first_weight", parametrize_with_jax_subset([0.7, 1e-9, 1e-40, 0], 0))
def test_mixture_derivatives_at_small_weights(backend, first_weight, monkeypatch):
    monkeypatch.setattr(reference_distributions, "ReferenceMixture", SignedWeightMixture)
    components = [draw_parameters(4, 1, seed) for seed in range(3)]
    origins = {
        name: np.stack([component[name] for component in components]) for name in components[0]
    }
    origins |= {
        "x": components[1]["mean"] + components[0]["x"] / 2,
        "weights": [first_weight, 1, 2],
    }
    origins |= {"mean": origins["mean"] / 4, "diag": origins["diag"] + 1}
    perturb, perturb_reference = make_perturbations(backend, **origins)
    is_reduced = backend.name == "jax"

    def compute_actual(t):
        params = perturb(t)
        return evaluate_operations(
            backend,
            lg.Mixture(params.weights, lg.LRDMvNormal(params.mean, params.factor, params.diag)),
            params.x,
            is_reduced,
        )

    def compute_expected(t):
        params = perturb_reference(t)
        with np.errstate(divide="ignore"):
            return evaluate_reference_operations(
                SignedWeightMixture(np.log(params.weights + 0j), make_low_rank_reference(params)),
                params.x,
                is_reduced,
            )

    check_derivatives(backend, compute_actual, compute_expected)


def test_gradient_at_zero_weight_matches_known_values(backend):
    xp = backend.xp
    grad = attrgetter("func.grad" if backend.name == "torch" else "grad")
    grad = grad(importlib.import_module(backend.name))

    def compute_logpdf(weights, dtype="float64"):
        components = lg.MvNormal(backend.array([[0], [1], [2]], dtype), [[1]])
        return lg.Mixture(weights, components).logpdf([0.3])

    actual = grad(compute_logpdf)(backend.array([0, 0.5, 0.5]))
    np.testing.assert_allclose(actual, [0.877, 0.537, -0.537], atol=1e-3)
    compute_logit_gradient = grad(
        lambda logits: compute_logpdf(xp.exp(logits) / xp.exp(logits).sum(), "float32")
    )
    actual = compute_logit_gradient(backend.array([-200, 0, 0], "float32"))
    np.testing.assert_allclose(actual, [0, 0.269, -0.269], atol=1e-3)


@only_torch
def test_kl_divergence_second_derivative_at_its_minimum(backend):
    for seed in range(8):
        origins = draw_parameters(5, 2, seed)
        perturb, perturb_reference = make_perturbations(backend, **origins)
        fixed = lg.LRDMvNormal(
            *(backend.array(origins[name]) for name in ("mean", "factor", "diag"))
        )

        def compute_actual(t, perturb=perturb, fixed=fixed):
            params = perturb(t)
            return {
                "kl": lg.kl_divergence(
                    fixed, lg.LRDMvNormal(params.mean, params.factor, params.diag)
                )
            }

        check_derivatives(
            backend,
            compute_actual,
            lambda t, line=perturb_reference: {
                "kl": make_low_rank_reference(line(0)).kl_divergence(
                    make_low_rank_reference(line(t))
                )
            },
        )


@pytest.mark.parametrize("dim", parametrize_with_jax_subset([6, 150], 6))
@pytest.mark.parametrize("diagonal", parametrize_with_jax_subset(["tied", "distinct"], "tied"))
def test_principal_axes_derivatives(backend, dim, diagonal):
    origins = draw_parameters(dim, 2)
    origins["factor"] *= [2, 1]
    perturb, perturb_reference = make_perturbations(
        backend, **origins | ({"diag": np.ones(dim)} if diagonal == "tied" else {})
    )

    def compute_actual(t):
        params = perturb(t)
        variances, axes = lg.LRDMvNormal(params.mean, params.factor, params.diag).principal_axes(2)
        return {"variances": variances, "axes": axes}

    def compute_expected(t):
        variances, axes = (
            array[..., :-3:-1]
            for array in np.linalg.eigh(make_low_rank_reference(perturb_reference(t)).cov)
        )
        initial_axes = np.linalg.eigh(make_low_rank_reference(perturb_reference(0)).cov)[1][
            :, :-3:-1
        ]
        return {
            "variances": variances,
            "axes": axes * np.sign(axes[np.abs(initial_axes).argmax(0), [0, 1]]),
        }

    check_derivatives(backend, compute_actual, compute_expected)


@only_torch
@pytest.mark.parametrize("variant", ["generic", "zero factor", "zero entry"])
@pytest.mark.parametrize("operation", ["posterior", "condition"])
def test_sample_derivatives_match_covariance_derivatives(backend, variant, operation, monkeypatch):
    """With the identity matrix as the normal variates, the draws form a covariance square root."""
    origins = MEASUREMENT_VARIANTS[variant](draw_parameters(12, 1) | {"A": np.ones((1, 12))})
    perturb, perturb_reference = make_perturbations(backend, **origins)

    def compute_actual(t):
        params = perturb(t)
        gaussian = lg.LRDMvNormal(0 * params.mean, params.factor, params.diag)
        model = lg.LinearGaussian(params.A, lg.MvNormal(backend.array([0]), [[1]]))
        gaussian = (
            model.posterior(gaussian, [0])
            if operation == "posterior"
            else gaussian.condition([0], [0])
        )
        offsets = [0]

        def draw_identity_columns(_, shape):
            offsets.append(offsets[-1] + shape[-1])
            return backend.array(np.eye(12)[:, offsets[-2] : offsets[-1]])

        monkeypatch.setattr(
            "lrdgauss._backend.random.RandomGenerator.normal", draw_identity_columns
        )
        draws = gaussian.sample(12, rng=0)
        return {"cov": draws.mT @ draws}

    def compute_expected(t):
        params = perturb_reference(t)
        if operation == "condition":
            return {
                "cov": make_low_rank_reference(params)
                .condition([0], np.zeros(1), np.arange(1, 12))
                .cov
            }
        joint = make_low_rank_reference(params).joint(
            params.A, ReferenceGaussian(np.zeros(1), np.eye(1))
        )
        return {"cov": joint.condition([12], np.zeros(1), np.arange(12)).cov}

    check_derivatives(backend, compute_actual, compute_expected)


NONDIFFERENTIABLE_CALLS = {
    "zero entry of diag": lambda d: lg.LRDMvNormal([0, 0], [[1], [1]], d - 1).sample(rng=0),
    "variances are equal": lambda d: (
        lg.LRDMvNormal([0, 0], [[], []], d / d.detach()).ellipse(0.5).radii
    ),
}


@only_torch
@pytest.mark.parametrize("message", NONDIFFERENTIABLE_CALLS)
@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_undefined_derivative_raises(backend, message, mode):
    torch = backend.xp
    function = NONDIFFERENTIABLE_CALLS[message]
    diag = backend.array([1, 2])
    values = function(diag.clone().requires_grad_())
    assert values.isfinite().all()
    with pytest.raises(ValueError, match=message):
        values.sum().backward() if mode == "reverse" else torch.func.jvp(function, (diag,), (diag,))


@only_torch
def test_forward_derivatives_match_known_values(backend):
    torch = backend.xp
    x = backend.array([1, 2, 0])
    gaussian = lg.LRDMvNormal(0 * x, [[1], [2], [1]], 1)
    np.testing.assert_allclose(torch.func.jacfwd(gaussian.logpdf)(x), np.array([-2, -4, 5]) / 7)
    with torch.autograd.forward_ad.dual_level():
        dual = gaussian.logpdf(torch.autograd.forward_ad.make_dual(x, backend.array([0, 1, 0])))
        np.testing.assert_allclose(torch.autograd.forward_ad.unpack_dual(dual).tangent, -4 / 7)
    for distribution in (gaussian, lg.LRDMvNormal(0 * x, [[1], [2], [1]], [0, 1, 1])):
        # Values cached by the first call must remain valid outside its transform.
        for _ in range(2):
            np.testing.assert_allclose(
                torch.func.hessian(distribution.logpdf)(x),
                -np.linalg.inv(distribution.cov()),
                atol=1e-12,
            )
