"""Dense and low-rank multivariate Gaussians, linear-Gaussian models and mixtures."""

import importlib
from typing import TYPE_CHECKING, Any

from ._distributions.base import Distribution
from ._distributions.divergence import kl_divergence
from ._distributions.ellipse import Ellipse
from ._distributions.gaussian import Gaussian
from ._distributions.linear_gaussian import LinearGaussian
from ._distributions.mixture import Mixture
from ._distributions.normals import LRDMvNormal, MvNormal
from ._distributions.student_t import StudentT
from ._storage import load, save

if TYPE_CHECKING:
    from ._fitting.estimators.mixtures import EM, PCAEM, FactorEM, MixtureEstimator
    from ._meta_estimators.classifier import Classifier
    from ._meta_estimators.imputer import Imputer
    from ._meta_estimators.regressor import Regressor

    __version__: str

__all__ = [
    "EM",
    "PCAEM",
    "Classifier",
    "Distribution",
    "Ellipse",
    "FactorEM",
    "Gaussian",
    "Imputer",
    "LRDMvNormal",
    "LinearGaussian",
    "Mixture",
    "MixtureEstimator",
    "MvNormal",
    "Regressor",
    "StudentT",
    "kl_divergence",
    "load",
    "save",
]


def __getattr__(name: str) -> Any:
    """Resolve the attribute `name` on first use.

    scikit-learn, Matplotlib and the package metadata are slow to import, so `import lrdgauss`
    defers the attributes that need them.
    """
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name == "plot":
        return importlib.import_module(".plot", __name__)
    if name in ("Classifier", "Imputer", "Regressor"):
        module = importlib.import_module(f"._meta_estimators.{name.lower()}", __name__)
        return getattr(module, name)
    if name in __all__:
        return getattr(importlib.import_module("._fitting.estimators.mixtures", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    """List the public names, including those that are imported lazily."""
    return __all__
