"""A stand-in for CuPy that keeps its arrays in NumPy, so that CuPy's branches run without a GPU.

Like CuPy, it rejects implicit conversion to NumPy, NumPy operands, and arrays that are not on the
current device. It exercises code paths only, not the numerical results or speed of a real GPU.
"""

import contextlib
import contextvars
import dataclasses
import sys
import threading
import types

import numpy as np

_DEVICE_STACK = contextvars.ContextVar("device", default=(0,))
_CHECK_LINALG = contextvars.ContextVar("linalg", default=False)


@dataclasses.dataclass(frozen=True)
class Device:
    id: int = None

    def __post_init__(self):
        device_id = _DEVICE_STACK.get()[-1] if self.id is None else getattr(self.id, "id", self.id)
        object.__setattr__(self, "id", device_id)

    def __enter__(self):
        _DEVICE_STACK.set((*_DEVICE_STACK.get(), self.id))

    def __exit__(self, *_):
        _DEVICE_STACK.set(_DEVICE_STACK.get()[:-1])


class ndarray:
    __array_priority__, __array_ufunc__, __hash__ = 100, None, None

    def __init__(self, data, device=None):
        self._data = np.asarray(data)
        self.device = device or Device()

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getattr__(self, name):
        if name in ("shape", "ndim", "dtype", "size", "itemsize", "flags"):
            return getattr(self._data, name)
        if name in ("T", "mT"):
            return ndarray(getattr(self._data, name), self.device)
        if name in ("astype", "conj", "copy", "ravel", "reshape", "transpose"):
            return lambda *args, **kwargs: _wrap_function(getattr(np.ndarray, name))(
                self, *args, **kwargs
            )
        raise AttributeError(name)

    def __getitem__(self, index):
        return ndarray(self._data[_unwrap(index, validate=False)], self.device)

    def __setitem__(self, index, value):
        _unwrap(self)[_unwrap(index, validate=False)] = _unwrap(value)

    def __repr__(self):
        return f"cupy.{self._data!r}"

    def get(self):
        return self._data.copy()


def _unwrap(value, validate=True):
    """Replace stand-in arrays by NumPy's. `validate` rejects host arrays and other devices."""
    if isinstance(value, list | tuple):
        return type(value)(_unwrap(item, validate) for item in value)
    if validate and isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if validate and isinstance(value, ndarray) and value.device != Device():
        raise ValueError(f"The array is on {value.device}, but the current one is {Device()}")
    return value._data if isinstance(value, ndarray) else value


def _wrap(value):
    if isinstance(value, list | tuple):
        return tuple(map(_wrap, value))
    return ndarray(value) if isinstance(value, np.ndarray | np.generic) else value


def _wrap_function(function):
    def call_wrapped(*args, **kwargs):
        if "device" in kwargs:
            raise TypeError("unexpected keyword argument 'device'")
        with np.errstate(all="ignore"):
            result = function(*_unwrap(args), **{k: _unwrap(v) for k, v in kwargs.items()})
        return kwargs["out"] if kwargs.get("out") is not None else _wrap(result)

    return call_wrapped


for _name in ["bool", "float", "int", "index", "len"]:
    setattr(ndarray, f"__{_name}__", lambda self, n=_name: getattr(self._data, f"__{n}__")())
for _name in ["lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"]:
    setattr(ndarray, f"__{_name}__", _wrap_function(getattr(np.ndarray, f"__{_name}__")))
for _name in ["add", "sub", "mul", "truediv", "floordiv", "pow", "matmul", "and", "or"]:
    for _method_name in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        setattr(ndarray, _method_name, _wrap_function(getattr(np.ndarray, _method_name)))


def asarray(values, dtype=None, copy=None):
    if isinstance(values, ndarray):
        values, copy = values._data, copy or values.device != Device() or None
    else:
        copy = True
    return ndarray(np.array(values, dtype, copy=copy))


def _cholesky(matrix):
    """Like CuPy, return invalid values for an indefinite `matrix` unless `errstate` is "raise"."""
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        if _CHECK_LINALG.get():
            raise
        return np.ones_like(matrix)


@contextlib.contextmanager
def errstate(linalg):
    token = _CHECK_LINALG.set(linalg == "raise")
    yield
    _CHECK_LINALG.reset(token)


class Generator:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.standard_normal, self.random = map(_wrap_function, (rng.standard_normal, rng.random))
        self.standard_gamma = _wrap_function(rng.standard_gamma)


class RandomState:
    def __init__(self, seed):
        generator = Generator(seed)
        self.standard_normal = generator.standard_normal
        self.random_sample = generator.random
        self.standard_gamma = generator.standard_gamma


_RANDOM_STATES = {}


def seed(seed=None):
    """Reset the global generator of the current device."""
    _RANDOM_STATES[Device()] = RandomState(seed)


def get_random_state():
    return _RANDOM_STATES.setdefault(Device(), RandomState(None))


def fuse(function):
    return function


class _Jit(threading.local):
    """Emulates a raw kernel serially, from the last lane of each warp to the first."""

    def rawkernel(self):
        def launch_kernel(function, grid, block, arguments):
            for block_index, row in np.ndindex(*grid, block[1]):
                self._lane_values = {}
                for lane in reversed(range(block[0])):
                    self.blockIdx = types.SimpleNamespace(x=block_index)
                    self.threadIdx = types.SimpleNamespace(x=lane, y=row)
                    function(*_unwrap(arguments))

        return lambda function: lambda *args: launch_kernel(function, *args)

    def shfl_down_sync(self, _, value, distance):
        lane_values = self._lane_values.setdefault(self.threadIdx.x, [])
        lane_values.append(value)
        return self._lane_values.get(self.threadIdx.x + int(distance), lane_values)[
            len(lane_values) - 1
        ]


def _register_module(name, source=None, excluded=(), **members):
    """Add module `name`, with `members` and the wrapped exports of `source` not in `excluded`."""
    module = sys.modules[name] = types.ModuleType(name)
    for key in set(getattr(source, "__all__", ())) - set(excluded):
        value = getattr(source, key)
        is_constant_or_type = not callable(value) or isinstance(value, type) or key.endswith("type")
        setattr(module, key, value if is_constant_or_type else _wrap_function(value))
    vars(module).update(members)
    return module


def install():
    """Register the stand-in as `cupy` and `cupyx` in `sys.modules`."""
    unsupported_names = {
        "vecdot",
        "matvec",
        "vecmat",
        "cumulative_sum",
        "astype",
        "matrix_transpose",
    }
    device = _register_module("cupy.cuda.device", Device=Device)
    _register_module(
        "cupy",
        np,
        unsupported_names | {name for name in np.__all__ if name.startswith("_")},
        ndarray=ndarray,
        array=asarray,
        asarray=asarray,
        fuse=fuse,
        astype=_wrap_function(np.astype),
        cuda=_register_module("cupy.cuda", Device=Device, device=device),
        fft=_register_module("cupy.fft", np.fft),
        linalg=_register_module(
            "cupy.linalg", np.linalg, unsupported_names, cholesky=_wrap_function(_cholesky)
        ),
        random=_register_module(
            "cupy.random",
            Generator=Generator,
            RandomState=RandomState,
            default_rng=Generator,
            seed=seed,
            get_random_state=get_random_state,
        ),
    )
    _register_module("cupyx", errstate=errstate, jit=_Jit())
