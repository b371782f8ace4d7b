"""The backend fixture that is shared by the tests, the conformance suite and the doctests."""

import dataclasses
import importlib
import importlib.util

import array_api_compat
import hypothesis
import numpy as np
import pytest
import threadpoolctl

import lrdgauss

BACKEND_MODULES = {"strict": "array_api_strict", "cupy-stand-in": "cupy", "jax": "jax.numpy"}
BACKEND_NAMES = {"numpy", "strict", "cupy", "torch", "jax"}

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@dataclasses.dataclass(frozen=True)
class Backend:
    """Transfers test data to and from a backend's device, without going through lrdgauss."""

    name: str
    xp: object = dataclasses.field(repr=False)
    device: object = dataclasses.field(default=None, repr=False)

    def array(self, values, dtype="float64"):
        """Copy `values` to this backend's device, as `dtype`."""
        values = np.array(values, dtype=dtype)
        if self.device is None:
            return self.xp.asarray(values)
        return array_api_compat.array_namespace(self.xp.zeros(0)).asarray(
            values, device=self.device
        )

    def numpy(self, array):
        """Assert that `array` is on this backend's device, and convert it to NumPy."""
        probe = self.array(0, "float32")
        if self.name == "numpy":
            assert isinstance(array, np.ndarray | np.generic)
            return np.asarray(array)
        assert type(array) is type(probe)
        assert array.device == probe.device
        if type(array).__module__.startswith("array_api_strict"):
            return np.from_dlpack(array.to_device(self.xp.Device("CPU_DEVICE")))
        if self.name == "torch":
            return array.numpy(force=True)
        if self.name == "cupy":
            return array.get()
        return np.asarray(array) if self.name == "jax" else np.from_dlpack(array, device="cpu")


def load_backend(name, device):
    """Import and configure backend `name`. `device` is a substring of a device name, or None."""
    name = {"array_api_strict": "strict", "jax.numpy": "jax"}.get(name, name)
    if name == "cupy-stand-in":
        importlib.import_module("tests.support.cupy_stand_in").install()
        # The stand-in emulates the raw kernel serially, which is slow. Only the conformance
        # tests that force this code path use it.
        lrdgauss._backend.tuning.MIN_CUDA_KERNEL_ROWS = 2**62
    if name == "jax":
        config = importlib.import_module("jax").config
        config.update("jax_enable_x64", True)
        # JAX's test time is dominated by compiling a small kernel for each new shape.
        config.update("jax_disable_most_optimizations", True)
    module = importlib.import_module(BACKEND_MODULES.get(name, name))
    probe = module.zeros(1) + 1  # CuPy imports without a GPU, and fails only here.
    if device := device or ("device1" if name == "strict" else None):
        devices = array_api_compat.array_namespace(probe).__array_namespace_info__().devices()
        device = next((d for d in devices if device in str(d)), device)
    backend = Backend(name.removesuffix("-stand-in"), module, device)
    backend.array(0)
    return backend


def has_gpu():
    return bool(importlib.util.find_spec("cupy")) and importlib.import_module("cupy").is_available()


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        help="an Array API module, strict or cupy-stand-in: run on it, and fail if it cannot run; "
        "may be repeated (default: numpy, and cupy where there is a GPU)",
    )
    parser.addoption("--device", help="the backend's device, or a substring of its name")


def pytest_configure(config):
    config.addinivalue_line("markers", "only(*backends): run only on these backends")
    config.addinivalue_line("markers", "slow_on_jax: slow on JAX, which compiles each new shape")
    selected_names = config.getoption("--backend") or ["numpy"] + ["cupy"] * has_gpu()
    config.backends = []
    for name in dict.fromkeys(selected_names):
        try:
            config.backends.append(load_backend(name, config.getoption("--device")))
        except Exception as error:
            raise pytest.UsageError(f"backend {name} cannot run: {error!r}") from error


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", metafunc.config.backends, ids=lambda b: b.name)


def pytest_collection_modifyitems(config, items):
    """Deselect tests for other backends. A test without the `backend` fixture defaults to NumPy."""
    selected_names = {backend.name for backend in config.backends}

    def is_selected(item):
        backend = getattr(getattr(item, "callspec", None), "params", {}).get("backend")
        only_marker = item.get_closest_marker("only")
        if only_marker and not (only_marker.args and BACKEND_NAMES.issuperset(only_marker.args)):
            raise pytest.UsageError(
                f"{item.nodeid}: only() takes one or more of {sorted(BACKEND_NAMES)}, "
                f"got {only_marker.args}"
            )
        if backend is None:
            return bool(selected_names & set(only_marker.args if only_marker else ["numpy"]))
        if backend.name == "jax" and item.get_closest_marker("slow_on_jax"):
            item.add_marker("slow")
        return only_marker is None or backend.name in only_marker.args

    items[:] = filter(is_selected, items)


@pytest.fixture(autouse=True, scope="session")
def _populate_doctest_namespace(doctest_namespace):
    doctest_namespace.update(lg=lrdgauss, np=np)


@pytest.fixture
def _limit_to_one_thread():
    """Use one thread: each thread allocates a block, so peak memory would depend on timing."""
    with threadpoolctl.threadpool_limits(1, "blas"):
        yield
