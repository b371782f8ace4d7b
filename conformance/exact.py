"""Exact evaluation of the derivations, and the coordinate indexing that they omit."""

import contextlib
import pickle
from typing import NamedTuple

import numpy as np

from derivations import DERIVATIONS

_CACHE_STACK = []


class ExactGaussian(NamedTuple):
    """A Gaussian's parameters, under the names that the derivations give them."""

    mu: np.ndarray
    Sigma: np.ndarray

    @classmethod
    def from_values(cls, values, prefix=""):
        return cls(values[f"{prefix}mean"], values[f"{prefix}cov"])

    def evaluate(self, name, **inputs):
        return evaluate_exact(name, **self._asdict(), **inputs)

    def get_blocks(self, first, second):
        return {
            "mu1": self.mu[first],
            "mu2": self.mu[second],
            "Sigma11": self.Sigma[np.ix_(first, first)],
            "Sigma21": self.Sigma[np.ix_(second, first)],
            "Sigma22": self.Sigma[np.ix_(second, second)],
        }


class ExactMixture(NamedTuple):
    """A mixture's weights and the `ExactGaussian` of its components."""

    w: list
    components: list

    @classmethod
    def from_values(cls, values):
        return cls(
            values["weights"],
            list(map(ExactGaussian, values["means"], values["covs"], strict=True)),
        )

    def evaluate(self, name, **inputs):
        return evaluate_exact(
            name,
            w=self.w,
            **_transpose_records([component._asdict() for component in self.components]),
            **inputs,
        )

    def evaluate_conditional(self, first, second, **inputs):
        blocks = _transpose_records(
            [component.get_blocks(first, second) for component in self.components]
        )
        return evaluate_exact("mixture-conditional", w=self.w, **blocks, **inputs)


def evaluate_exact(name, **inputs):
    if not _CACHE_STACK:
        return DERIVATIONS[name].at(**inputs)
    key = pickle.dumps((name, inputs))
    if key not in _CACHE_STACK[-1]:
        _CACHE_STACK[-1][key] = DERIVATIONS[name].at(**inputs)
    return _CACHE_STACK[-1][key]


@contextlib.contextmanager
def cache_evaluations():
    """Evaluate each derivation once at the same inputs, across all code paths."""
    _CACHE_STACK.append({})
    try:
        yield
    finally:
        _CACHE_STACK.pop()


def to_floats(values):
    return np.array(values, dtype=float)


def _transpose_records(records):
    return {key: [record[key] for record in records] for key in records[0]}
