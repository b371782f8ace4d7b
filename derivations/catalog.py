"""Every derivation, by topic and by name, in reading order."""

from dataclasses import dataclass
from types import ModuleType

from .engine.derivation import Derivation
from .topics import (
    classes,
    density,
    em,
    estimation,
    factor_analysis,
    geometry,
    information,
    linear_gaussian,
    low_rank,
    missing,
    mixtures,
    partition,
    rotation,
    selection,
    shrinkage,
    singular,
    spiked,
    student,
    subspace,
)


@dataclass(frozen=True)
class Topic:
    """The content of one page; `slug` is its file name without the extension."""

    slug: str
    title: str
    introduction: str
    derivations: list[Derivation]


def _create_topic(module: ModuleType) -> Topic:
    """Create a topic from the docstring (title, introduction) and `DERIVATIONS` of `module`."""
    title, _, introduction = (module.__doc__ or "").partition("\n\n")
    slug = module.__name__.rpartition(".")[2].replace("_", "-")
    return Topic(slug, title, introduction.strip(), module.DERIVATIONS)


TOPICS = [
    _create_topic(module)
    for module in (
        density,
        geometry,
        partition,
        linear_gaussian,
        low_rank,
        rotation,
        information,
        spiked,
        singular,
        mixtures,
        estimation,
        em,
        factor_analysis,
        subspace,
        shrinkage,
        missing,
        student,
        selection,
        classes,
    )
]
DERIVATIONS = {derivation.name: derivation for topic in TOPICS for derivation in topic.derivations}
