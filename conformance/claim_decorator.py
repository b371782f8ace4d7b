"""The decorator that builds a conformance test and verifies the coverage that it declares."""

import contextlib
import inspect
import os
import zlib

import hypothesis
import pytest
from hypothesis import strategies as st

import lrdgauss
from derivations import Derivation

from .accuracy import TOLERANCE
from .cases import ALL_KINDS
from .code_paths import CODE_PATHS, force_code_path, get_code_paths
from .context import ConformanceContext
from .exact import cache_evaluations


def covers(operations, derivations, *, kinds=ALL_KINDS, code_paths=tuple(CODE_PATHS)):
    """Run a function of a `ConformanceContext` for each backend, dtype, kind and code path.

    `operations` and `derivations` are space-separated names, and the test fails if it does not
    use one. They must be string literals, because `derivations/claims.py` parses them. The seed
    depends on the function's name, the dtype and the kind, so renaming changes the inputs.
    """

    def decorate(check):
        @pytest.mark.parametrize("kind", kinds)
        @pytest.mark.parametrize("dtype", TOLERANCE)
        def test(backend, dtype, kind):
            salt = zlib.crc32(f"{check.__name__} {dtype} {kind}".encode())

            @hypothesis.seed(salt)
            @hypothesis.settings(
                max_examples=_get_max_examples(backend), phases=[hypothesis.Phase.generate]
            )
            @hypothesis.given(_build_strategy(backend, salt))
            def run_examples(choices):
                with cache_evaluations():
                    for code_path in get_code_paths(backend, code_paths):
                        hypothesis.note(f"on the code path {code_path!r}")
                        with force_code_path(code_path):
                            check(
                                ConformanceContext(
                                    backend, dtype, kind, **choices, code_path=code_path
                                )
                            )

            with _record_usage(operations.split()) as used_names:
                run_examples()
            unused_names = {*operations.split(), *derivations.split()} - used_names
            assert not unused_names, (
                f"{check.__name__} claims to cover {unused_names}, and never uses them"
            )

        test.__name__, test.__doc__ = check.__name__, check.__doc__
        return test

    return decorate


def _get_max_examples(backend):
    """Default to one example on JAX, which recompiles wherever shapes depend on the data."""
    return int(os.environ.get("CONFORMANCE_EXAMPLES", 1 if backend.name == "jax" else 2))


def _build_strategy(backend, salt):
    """Hypothesis starts with the first value of each list, so the hardest values come first."""
    # Eager JAX compiles a kernel for every new shape.
    n_shapes = 1 if backend.name == "jax" else None
    return st.fixed_dictionaries(
        {
            "dim": st.sampled_from([4, 2, 3, 5][:n_shapes]),
            "rank": st.sampled_from([2, 0, 1, 3, 6][:n_shapes]),
            "severity": st.sampled_from([1.0, 0.0, 0.25, 0.5, 0.75]),
            "scale_decades": st.sampled_from([6, 0, 2]),
            "seed": st.tuples(st.integers(0, 2**32), st.just(salt)),
        }
    )


class _Spy:
    """A descriptor that wraps a class attribute and calls `on_access` on each access."""

    def __init__(self, attribute, on_access):
        self.attribute, self.on_access = attribute, on_access

    def __get__(self, instance, owner):
        self.on_access()
        return self.attribute.__get__(instance, owner)


@contextlib.contextmanager
def _record_usage(operations):
    """Collect the names of the operations that run, and of the derivations that are evaluated."""
    used_names = set()
    original_at = Derivation.at

    def record_calls(function, name):
        def wrapper(*args, **kwargs):
            used_names.add(name or args[0].name)
            return function(*args, **kwargs)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Derivation, "at", record_calls(original_at, None))
        for name in operations:
            public_name, _, member = name.partition(".")
            owner = getattr(lrdgauss, public_name)
            member = member or "__init__"
            if not inspect.isclass(owner):
                patch.setattr(lrdgauss, public_name, record_calls(owner, name))
                continue
            # An abstract method is reached through the subclasses that implement it.
            is_abstract = member in getattr(owner, "__abstractmethods__", ())
            for cls in owner.__subclasses__() if is_abstract else [owner]:
                spy = _Spy(
                    inspect.getattr_static(cls, member), lambda name=name: used_names.add(name)
                )
                patch.setattr(cls, member, spy)
        yield used_names
