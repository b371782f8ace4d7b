"""torch's `vmap`, and its settings that trade matmul precision for speed."""

import contextlib

import numpy as np
import pytest

import lrdgauss as lg
from tests.support.operation_catalog import build_operation_catalog
from tests.support.reference_distributions import ReferenceGaussian
from tests.support.structures import STRUCTURES, Case

pytestmark = pytest.mark.only("torch")
parametrize_structures = pytest.mark.parametrize(
    "kind", [*STRUCTURES, "zero_diag", "cov*", "low_rank*"]
)


@parametrize_structures
def test_vmap_over_samples_matches_batched_call(backend, kind):
    case = Case(backend)
    distribution = case.build_distribution(kind)[0]
    x = case.to_backend(case.draw_normal(60, case.dim))
    model = lg.LinearGaussian(x[:2], lg.MvNormal(x[0, :2], [[1, 0], [0, 1]]))
    for call in (
        distribution.logpdf,
        lambda x: distribution.logpdf(x, x < 1),
        lambda x: distribution.impute(x.where(x < 1, np.nan))[0],
        lambda x: distribution.condition([2, 0], x[..., :2]).mean,
        lambda x: distribution.affine(x[..., None, :]).variance,
        lambda x: model.posterior(distribution, x[..., :2]).mean,
        getattr(distribution, "solve", None) or distribution.responsibilities,
    ):
        case.assert_close(backend.xp.func.vmap(call)(x), backend.numpy(call(x)))


@pytest.mark.parametrize("parameter_index", range(3), ids=["mean", "factor", "diag"])
def test_vmap_over_parameter_matches_reference(backend, parameter_index):
    case = Case(backend)
    func = backend.xp.func
    parameters = [case.draw_normal(4), case.draw_normal(4, 2), np.ones(4)]
    parameters[parameter_index] = 1 + np.abs(
        case.draw_normal(3, *parameters[parameter_index].shape)
    )
    x = case.draw_normal(4)
    reference = ReferenceGaussian(
        parameters[0], parameters[1] @ parameters[1].mT + parameters[2][..., None] * np.eye(4)
    )
    in_dims = tuple(0 if k == parameter_index else None for k in range(3))

    def compute_outputs(*parameters):
        gaussian = lg.LRDMvNormal(*parameters)
        mixture = lg.Mixture(parameters[2][:2], [gaussian, gaussian])
        return gaussian.logpdf(x.tolist()), mixture.logpdf(x.tolist()), gaussian.sample(2, rng=0)

    *densities, draws = func.vmap(compute_outputs, in_dims, randomness="same")(
        *map(case.to_backend, parameters)
    )
    for actual in densities:
        case.assert_close(actual, reference.logpdf(x))
    assert draws.shape == (3, 2, 4)


def test_per_sample_gradients_match_closed_form(backend):
    case = Case(backend)
    func = backend.xp.func
    distribution, reference = case.build_distribution("zero_diag")
    x = case.draw_normal(5, case.dim)
    case.assert_close(
        func.vmap(func.grad(distribution.logpdf))(case.to_backend(x)),
        -reference.solve(x - reference.mean),
    )


@contextlib.contextmanager
def emulate_bfloat16_matmul(torch):
    """Set "medium" matmul precision and emulate its bfloat16 rounding, which a CPU may skip."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Bfloat16Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.__name__.split(".")[0] in ("mm", "bmm", "addmm", "mv", "dot"):
                args = [a.bfloat16().float() if a.dtype == torch.float32 else a for a in args]
            return function(*args, **(kwargs or {}))

    torch.set_float32_matmul_precision("medium")
    try:
        with Bfloat16Mode():
            yield
    finally:
        assert torch.get_float32_matmul_precision() == "medium"
        torch.set_float32_matmul_precision("highest")


PRECISION_MODES = {
    "autocast": lambda torch: torch.autocast("cpu"),
    "bfloat16 matmul": emulate_bfloat16_matmul,
}


@parametrize_structures
@pytest.mark.parametrize("mode", PRECISION_MODES)
@pytest.mark.parametrize(("dim", "sample_shape"), [(12, ()), (12, (3,)), (600, (60,))])
def test_float32_results_are_accurate_in_reduced_precision_modes(
    backend, kind, mode, dim, sample_shape
):
    def compute_results():
        case = Case(backend, dim=dim, layout=((), (), sample_shape), dtype="float32")
        distribution = case.build_distribution(kind)[0]
        operations = build_operation_catalog(case, distribution) | {
            "mean": lambda: distribution.mean
        }
        if isinstance(distribution, lg.Gaussian):
            operations["ellipse"] = lambda: distribution.marginal([0, 1]).ellipse(0.5).boundary()
        return {
            name: call()
            for name, call in operations.items()
            if dim < 100 or name in ("logpdf", "sample")
        }

    expected = compute_results()
    with PRECISION_MODES[mode](backend.xp):
        actual = compute_results()
    for name in expected:
        Case(backend, dtype="float32").assert_close(actual[name], backend.numpy(expected[name]))


@pytest.mark.parametrize("mode", PRECISION_MODES)
def test_gradients_and_fits_are_accurate_in_reduced_precision_modes(backend, mode):
    case = Case(backend, dtype="float32")
    x = case.to_backend(case.draw_normal(100, 12))
    factor = case.to_backend(case.draw_normal(12, 2)).requires_grad_()

    def compute_results():
        logpdf = lg.LRDMvNormal([0] * 12, factor, 1).logpdf(x).sum()
        fitted = lg.FactorEM(2, 1, random_state=0).fit(x)
        return backend.xp.autograd.grad(logpdf, factor)[0], fitted.score_samples(x)

    with PRECISION_MODES[mode](backend.xp):
        actual_results = compute_results()
    for actual, expected in zip(actual_results, compute_results(), strict=True):
        case.assert_close(actual, backend.numpy(expected))
