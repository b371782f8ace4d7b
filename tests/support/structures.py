"""Random well-conditioned distributions of every structure, each with a dense reference."""

import dataclasses

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import lrdgauss as lg
from tests.support.reference_distributions import ReferenceGaussian, ReferenceMixture, get_variance

DENSE_KINDS = ("cov", "precision", "cholesky")
LOW_RANK_KINDS = ("low_rank", "zero_diag", "factor_model")
SPIKED_KINDS = ("posterior", "joint")
GAUSSIAN_KINDS = (*DENSE_KINDS, *LOW_RANK_KINDS, *SPIKED_KINDS)
MIXTURE_KINDS = (
    "cov*",
    "low_rank*",
    "posterior*",
    "low_rank+zero_diag",
    "low_rank+joint",
    "cov+joint",
)
STRUCTURES = ("cov", "low_rank", "posterior")

# The smallest dimension at which neither of SPIKED_KINDS falls back to a dense covariance.
DIM = 12
TOLERANCE = {"float64": 1e-9, "float32": 1e-4}

# Batch shapes of the mean, the covariance and the argument. JAX runs only the last layout.
BATCH_LAYOUTS = [
    ((), (), ()),
    ((), (), (2, 1, 3)),
    ((), (), (0,)),
    ((1,), (1,), (1,)),
    ((3,), (), (2, 1)),
    ((), (2,), ()),
    ((2,), (2,), (3, 1)),
    ((2,), (2,), (3, 2)),
    ((3, 1), (2,), (2, 1, 1)),
    ((2,), (3, 1), (2,)),
    ((2, 3), (2, 1), (1, 3)),
    ((2,), (2,), (0, 1)),
    ((0,), (), ()),
    ((), (0,), (2, 1)),
    ((), (), (3,)),
]


except_jax = pytest.mark.only("numpy", "strict", "cupy", "torch")


def limit_jax_params(values, *jax_values):
    """Parametrize over `values`, but on JAX, which compiles per shape, only over `jax_values`."""
    return [
        pytest.param(value, marks=() if value in jax_values else except_jax) for value in values
    ]


@dataclasses.dataclass
class Case:
    """Builds distributions and compares results for one choice of shapes, dtype and seed."""

    backend: object
    dim: int = DIM
    rank: int = 1
    layout: tuple = BATCH_LAYOUTS[-1]
    dtype: str = "float64"
    seed: int = 0

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)

    def to_backend(self, values):
        return self.backend.array(values, self.dtype)

    def draw_normal(self, *shape):
        """Draw standard normal values, rounded to be exact in both float32 and float64."""
        return np.round(self.rng.normal(size=shape) * 4096) / 4096

    def draw_points(self, n_features):
        return self.draw_normal(*self.layout[2], n_features)

    def build_distribution(self, kind, dim=None):
        """Return a distribution of the given `kind` and its dense reference.

        `kind` is one of `GAUSSIAN_KINDS`, "a*" for a mixture over a batch of kind a, or "a+b" for
        a mixture built from a list of one a and one b.
        """
        dim = dim or self.dim
        mean_batch, cov_batch, _ = self.layout
        if kind in GAUSSIAN_KINDS:
            return self._build_gaussian(kind, dim, mean_batch, cov_batch, self.rank)
        weights = 1 + np.abs(self.draw_normal(*mean_batch, 2))
        if kind.endswith("*"):
            components, reference = self._build_gaussian(
                kind[:-1], dim, (*mean_batch, 2), (*cov_batch, 2), self.rank
            )
        else:
            first_kind, second_kind = kind.split("+")
            components, references = zip(
                self._build_gaussian(first_kind, dim, mean_batch, (), self.rank),
                self._build_gaussian(second_kind, dim, (), cov_batch, self.rank + 1),
                strict=True,
            )
            reference = ReferenceGaussian(
                np.stack(np.broadcast_arrays(*(member.mean for member in references)), axis=-2),
                np.stack(np.broadcast_arrays(*(member.cov for member in references)), axis=-3),
            )
        mixture = lg.Mixture(self.to_backend(weights), components)
        return mixture, ReferenceMixture(np.log(weights), reference)

    def _build_gaussian(self, kind, dim, mean_batch, cov_batch, rank):
        if kind in SPIKED_KINDS:
            return self._build_spiked(kind, dim, mean_batch, cov_batch)
        to_backend = self.to_backend
        mean = self.draw_normal(*mean_batch, dim)
        factor = self.draw_normal(*cov_batch, dim, rank) / 2
        diag = 1 + np.abs(self.draw_normal(*cov_batch, dim))
        if kind == "zero_diag" and rank:
            diag[..., 0], factor[..., 0, 0] = 0, 2
        cov = factor @ factor.mT + diag[..., None] * np.eye(dim)
        if kind == "cov":
            distribution = lg.MvNormal(to_backend(mean), to_backend(cov))
        elif kind == "precision":
            distribution = lg.MvNormal.from_precision(
                to_backend(mean), to_backend(np.linalg.inv(cov))
            )
        elif kind == "cholesky":
            distribution = lg.MvNormal.from_cholesky(
                to_backend(mean), to_backend(np.linalg.cholesky(cov))
            )
        elif kind == "factor_model":
            factor_cov = np.eye(rank) + 0.25
            distribution = lg.LRDMvNormal.from_factor_model(
                to_backend(mean), to_backend(factor), to_backend(factor_cov), to_backend(diag)
            )
            cov = cov + factor @ (factor_cov - np.eye(rank)) @ factor.mT
        else:
            distribution = lg.LRDMvNormal(to_backend(mean), to_backend(factor), to_backend(diag))
        return distribution, ReferenceGaussian(mean, cov)

    def _build_spiked(self, kind, dim, mean_batch, cov_batch):
        n_features = dim if kind == "posterior" else dim - 2
        prior, reference = self._build_gaussian("low_rank", n_features, mean_batch, cov_batch, 1)
        noise, noise_reference = self._build_gaussian("cov", 2, (), (), 1)
        A = self.draw_normal(2, n_features) / 2
        y = self.draw_normal(2)
        model = lg.LinearGaussian(self.to_backend(A), noise)
        reference = reference.joint(A, noise_reference)
        if kind == "posterior":
            distribution = model.posterior(prior, self.to_backend(y))
            reference = reference.condition([dim, dim + 1], y, np.arange(dim))
        else:
            distribution = model.joint(prior)
        assert type(distribution) is lg.Gaussian
        return distribution, reference

    def assert_close(self, actual, expected):
        """Compare shape, dtype, device and values, relative to the largest entry."""
        actual = self.backend.numpy(actual)
        expected = np.asarray(expected)
        assert (actual.shape, actual.dtype) == (expected.shape, np.dtype(self.dtype))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE[self.dtype] * scale)

    def assert_same_distribution(self, actual, reference):
        """Compare the shapes, moments, density and weights of `actual` with `reference`."""
        assert (*actual.batch_shape, actual.dim) == reference.mean.shape
        self.assert_close(actual.mean, reference.mean)
        self.assert_close(actual.cov(), reference.cov)
        if self.backend.name != "jax":
            x = self.draw_normal(actual.dim)
            self.assert_close(actual.variance, get_variance(reference))
            self.assert_close(actual.logpdf(self.to_backend(x)), reference.logpdf(x))
        if isinstance(reference, ReferenceMixture):
            self.assert_close(actual.weights, reference.weights)


def for_random_cases(backend, *kinds, max_examples=8):
    """Run the decorated function on random cases. JAX compiles per shape, so it runs only one."""
    is_spiked = any(name in kind for kind in kinds for name in SPIKED_KINDS)
    cases = st.builds(
        Case,
        st.just(backend),
        dim=st.sampled_from([DIM, 20] if is_spiked else [3, 1, 2, 5, DIM]),
        rank=st.sampled_from([1, 0, 2, 6]),
        layout=st.sampled_from(BATCH_LAYOUTS),
        dtype=st.sampled_from(list(TOLERANCE)),
        seed=st.integers(0, 2**32),
    )

    def run_cases(check_case):
        if backend.name == "jax":
            check_case(Case(backend))
        else:
            # Cases are small already, so shrinking one would only delay the report.
            settings(max_examples=max_examples, phases=[Phase.generate])(given(cases)(check_case))()

    return run_cases
