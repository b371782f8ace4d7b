"""Requirements of GPU backends, checked on the CPU with array-api-strict."""

import collections

import array_api_compat.numpy
import numpy as np
import pytest

import lrdgauss as lg
from lrdgauss._backend import arrays
from tests.support.operation_catalog import build_operation_catalog
from tests.support.structures import STRUCTURES, Case

pytestmark = pytest.mark.only("strict")
parametrize_structures = pytest.mark.parametrize("kind", [*STRUCTURES, "cov*", "low_rank*"])
HOST_READ_METHODS = "__bool__", "__float__", "__int__", "__index__", "__dlpack__"


def count_calls(monkeypatch, owner, *names):
    """Patch the attributes `names` of `owner`, and return a Counter of their calls."""
    counts = collections.Counter()

    def wrap_function(name, function):
        def call_and_count(*args, **kwargs):
            counts[name] += 1
            return function(*args, **kwargs)

        return call_and_count

    for name in names:
        monkeypatch.setattr(owner, name, wrap_function(name, getattr(owner, name)))
    return counts


@parametrize_structures
@pytest.mark.parametrize("device", ["device2", "no_float64"])
def test_operations_run_on_limited_devices_with_static_shapes(backend, kind, device):
    """Results match the default device's, with no float64 and no data-dependent shape."""
    limited_backend = type(backend)(backend.name, backend.xp, backend.xp.Device(device))
    case = Case(limited_backend, dtype="float32")
    default_case = Case(backend, dtype="float32")
    expected = build_operation_catalog(default_case, default_case.build_distribution(kind)[0])
    with backend.xp.ArrayAPIStrictFlags(boolean_indexing=False, data_dependent_shapes=False):
        for name, call in build_operation_catalog(case, case.build_distribution(kind)[0]).items():
            actual = call()
            assert actual.device == limited_backend.device
            default_case.assert_close(
                actual.to_device(backend.device), backend.numpy(expected[name]())
            )


def test_indices_work_on_device_without_int64(backend):
    mean = backend.xp.asarray([1.0, 2, 3], device=backend.xp.Device("no_x64"))
    conditional = lg.LRDMvNormal(mean, [[1], [2], [1]], 1).condition([2, 0], [3, 4])
    np.testing.assert_allclose(conditional.to("numpy").mean, [4], rtol=1e-6)


def test_mixed_devices_raise_value_error(backend):
    with pytest.raises(ValueError, match="mixed devices"):
        lg.MvNormal(backend.array([0]), [[1]]).logpdf(backend.xp.zeros(1))


@parametrize_structures
def test_host_read_count_is_bounded_for_many_samples(backend, kind, monkeypatch):
    host_reads = count_calls(monkeypatch, type(backend.array(0)), *HOST_READ_METHODS)
    case = Case(backend, layout=((), (), (500,)))
    max_reads = {"logpdf": 3, "sample": 1, "variance": 0, "cov": 0, "entropy": 0, "solve": 0}
    max_reads |= {"observed": 40, "impute": 40}
    for name, call in build_operation_catalog(case, case.build_distribution(kind)[0]).items():
        call()
        host_reads.clear()
        call()
        assert host_reads.total() <= max_reads.get(name, 10), name


@parametrize_structures
def test_operations_avoid_functions_that_are_slow_or_limited_in_cupy(backend, kind, monkeypatch):
    """In CuPy, solve does not broadcast, vecdot copies, and clip and nonzero synchronize."""
    linalg_calls = count_calls(monkeypatch, backend.xp.linalg, "solve", "vecdot")
    namespace_calls = count_calls(monkeypatch, backend.xp, "vecdot", "clip", "nonzero")
    case = Case(backend, layout=((), (2,), (3, 1)))
    for call in build_operation_catalog(case, case.build_distribution(kind)[0]).values():
        call()
    assert not linalg_calls + namespace_calls


@pytest.mark.parametrize("kind", ["low_rank", "low_rank*"])
def test_well_conditioned_low_rank_calls_no_qr_or_svd(backend, kind, monkeypatch):
    unbatched_calls = count_calls(monkeypatch, backend.xp.linalg, "qr", "svd")
    case = Case(backend, rank=3, layout=((), (2,), (30, 1)))
    operations = build_operation_catalog(case, case.build_distribution(kind)[0])
    for name in ("logpdf", "observed", "impute", "sample", "marginal", "condition"):
        operations[name]()
        assert not unbatched_calls, name


def test_sampling_uses_only_uniform_and_standard_normal_variates(backend):
    class MinimalGenerator(np.random.Generator):
        choice = multinomial = normal = permutation = multivariate_normal = None

    mixture = Case(backend).build_distribution("low_rank*")[0]
    draws = mixture.sample(5, MinimalGenerator(np.random.PCG64(0))), mixture.sample(5, 0)
    np.testing.assert_array_equal(*map(backend.numpy, draws))


@pytest.mark.parametrize("multiplier", [np.nan, -1.0, 0.0])
def test_silent_cholesky_failure_is_detected(backend, monkeypatch, multiplier):
    monkeypatch.setattr(backend.xp.linalg, "cholesky", lambda matrix: matrix * multiplier)
    with pytest.raises(ValueError, match="cov must be positive definite"):
        lg.MvNormal(backend.array([0, 0]), [[1, 2], [2, 1]])


def test_marginal_works_through_array_api_compat_wrappers(monkeypatch):
    """CuPy uses array-api-compat, whose wrappers accept fewer options. NumPy usually skips it."""
    monkeypatch.setitem(arrays._NAMESPACE_CACHE, np.ndarray, array_api_compat.numpy)
    cov = np.array([[4.0, 1, 1], [1, 3, 1], [1, 1, 2]])
    actual = lg.MvNormal(np.zeros(3), cov).marginal([2, 0]).cov()
    np.testing.assert_allclose(actual, [[2, 1], [1, 4]])


@parametrize_structures
def test_transfer_to_device_without_float64(backend, kind):
    limited_backend = type(backend)(backend.name, backend.xp, backend.xp.Device("no_float64"))
    distribution, reference = Case(backend).build_distribution(kind)
    for source in (distribution, distribution.to("numpy")):
        for dtype in ("float32", None):
            moved = source.to(backend.xp, device=limited_backend.device, dtype=dtype)
            Case(limited_backend, dtype="float32").assert_same_distribution(moved, reference)
        with pytest.raises(ValueError, match="float64 is not available"):
            source.to(backend.xp, device=limited_backend.device, dtype="float64")
