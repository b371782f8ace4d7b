"""The search for the shrinkage and the sizes. Each trial starts from the best one so far."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._backend.arrays import cast, get_namespace, indices_from_host
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_scalar, to_host
from ..._covariance.base import CovarianceStructure
from ..data.dataset import InMemoryDataset
from ..em.factor_analysis import FactorAnalysisFamily
from ..em.parameters import MixtureParameters
from ..em.regularization import VarianceScales
from ..initialization.initializer import Initializer, initialize_from_labels
from .cross_validation import CrossValidator, Hyperparameters, Trial

type SearchStep[C: CovarianceStructure] = Callable[[Trial[C], int], Trial[C] | None]
"""Maps a trial and a direction, -1 or 1, to the neighboring trial, or to None if there is none."""

GRID_RATIO = 4.0
"""The ratio between neighboring values of the shrinkage."""

# One M-step says nothing about a column in which under a quarter of the values are observed.
_MAX_ONE_STEP_SLOWDOWN = 4.0
# The gain, in nats over all held-out samples, that is required to give up maximum likelihood or
# invariance to the columns' units.
_MIN_EVIDENCE = 20.0
# The gain required of a larger model, in nats per sample and column, beyond a few nats for noise.
_MARGIN_PER_COLUMN = 2e-4
# Sizes above this are searched only in steps of 50%.
_MAX_EXACT_SIZE = 12


@dataclasses.dataclass(frozen=True)
class HyperparameterSearch[C: CovarianceStructure]:
    """Local searches over the hyperparameters. Its methods synchronize the device.

    Each search returns its trial unchanged unless its hyperparameter is in `auto_options`.
    """

    validator: CrossValidator[C]
    initializer: Initializer
    auto_options: frozenset[str]

    @property
    def _margin(self) -> float:
        """The gain in `Trial.score` that is required of a larger model."""
        dim = int(self.validator.subsample.x.shape[1])
        return 3 + _MARGIN_PER_COLUMN * self.validator.held_out_weight * dim

    def with_initial_shrinkage(self, hyperparameters: Hyperparameters) -> Hyperparameters:
        """Set the shrinkage to the value at which its search begins, if it is "auto"."""
        if "shrinkage" not in self.auto_options:
            return hyperparameters
        return hyperparameters._replace(shrinkage=1 + hyperparameters.rank / 2)

    def fit_first_trial(
        self,
        hyperparameters: Hyperparameters,
        scales: VarianceScales,
        parameters: MixtureParameters[C],
    ) -> Trial[C]:
        """Fit every fold from the one model in `parameters`, and tune the shrinkage."""
        model_indices = np.zeros(self.validator.n_folds, int)
        parameters = parameters.select_models(model_indices, hyperparameters.n_components)
        return self.tune_shrinkage(self.validator.fit_trial(hyperparameters, scales, parameters))

    def tune_shrinkage(self, trial: Trial[C], refit: bool = True) -> Trial[C]:
        """Hill-climb from `trial` over a geometric grid of shrinkage values.

        With `refit`, a value that scores better after one M-step must also do so after a refit.
        """
        if "shrinkage" not in self.auto_options:
            return trial
        validator, margin = self.validator, self._margin / 4
        slowdown = validator.subsample.column_statistics.missing_slowdown
        is_one_step_uninformative = slowdown > _MAX_ONE_STEP_SLOWDOWN

        def step_shrinkage(current: Trial[C], direction: int) -> Trial[C]:
            shrinkage = current.hyperparameters.shrinkage * GRID_RATIO**direction
            target = current.hyperparameters.shrinkage_target
            neighbor = validator.score_after_one_m_step(current, shrinkage, target)
            if refit and (is_one_step_uninformative or neighbor.score > current.score + margin):
                return validator.refit_with_shrinkage(current, shrinkage, target)
            return neighbor

        return hill_climb(trial, step_shrinkage, margin, margin)

    def select_shrinkage_target(self, trial: Trial[C]) -> Trial[C]:
        """Switch `trial` to the isotropic target if that has a clearly higher `tail_score`.

        The isotropic target makes the model depend on the columns' units, so it needs evidence.
        """
        is_isotropic = trial.hyperparameters.shrinkage_target == "isotropic"
        if is_isotropic or "shrinkage_target" not in self.auto_options:
            return trial
        validator, variance = self.validator, trial.scales.within_cluster
        xp = get_namespace(variance)
        # Begin with the shrinkage that adds as much to a typical column as the present one does.
        typical_ratio = read_scalar(xp.exp(xp.mean(xp.log(variance))) / xp.mean(variance), 1)
        shrinkage = trial.hyperparameters.shrinkage * typical_ratio
        isotropic = validator.score_after_one_m_step(trial, shrinkage, "isotropic")
        isotropic = self.tune_shrinkage(isotropic, refit=False)

        min_gain = _MIN_EVIDENCE + 25 * self._margin
        if isotropic.tail_score > trial.tail_score + min_gain / 2:
            shrinkage = isotropic.hyperparameters.shrinkage
            isotropic = validator.refit_with_shrinkage(trial, shrinkage, "isotropic")
            isotropic = self.tune_shrinkage(isotropic)
        if min_gain < isotropic.tail_score - trial.tail_score < 10 * min_gain:
            # The gain may come from the additional iterations, so give the diagonal target more.
            shrinkage = trial.hyperparameters.shrinkage
            trial = validator.refit_with_shrinkage(isotropic, shrinkage, "diagonal")
            trial = self.tune_shrinkage(trial)
        return isotropic if isotropic.tail_score > trial.tail_score + min_gain else trial

    def is_shrinkage_unnecessary(self, trial: Trial[C]) -> bool:
        """Whether the shrinkage is "auto", and a shrinkage of 0 scores about as well as `trial`."""
        validator, target = self.validator, trial.hyperparameters.shrinkage_target
        min_score = trial.score - _MIN_EVIDENCE
        return (
            "shrinkage" in self.auto_options
            and validator.score_after_one_m_step(trial, 0.0, target).score > min_score
            and validator.refit_with_shrinkage(trial, 0.0, target).score > min_score
        )

    def select_sizes(self, trial: Trial[C]) -> Trial[C]:
        """Grow the rank, then the number of components, and then refine both in steps of 1."""
        margin = self._margin

        def step_rank_and_tune(current: Trial[C], direction: int) -> Trial[C] | None:
            neighbor = self._step_rank(current, direction)
            return None if neighbor is None else self.tune_shrinkage(neighbor)

        if "rank" in self.auto_options:
            trial = self.select_shrinkage_target(trial)
            trial = hill_climb(trial, step_rank_and_tune, -margin / 2, margin / 2)
        best = self.select_shrinkage_target(trial)
        if "n_components" in self.auto_options:
            best = self._grow_n_components(best)
        for name, step in (("n_components", self._step_n_components), ("rank", self._step_rank)):
            size = getattr(best.hyperparameters, name)
            if name in self.auto_options and 2 < size <= _MAX_EXACT_SIZE:
                best = hill_climb(best, functools.partial(step, exact=True), -margin / 2, margin)
        return self.select_shrinkage_target(best) if best.hyperparameters.n_components > 1 else best

    def _grow_n_components(self, trial: Trial[C]) -> Trial[C]:
        """Add components to `trial`, lowering the rank as needed, and return the best trial.

        Stops after two successive sizes without a gain, or after one above `_MAX_EXACT_SIZE`.
        """
        best, margin = trial, self._margin
        while grown := self._step_n_components(trial, 1):
            previous, trial = trial, self._retune_rank(grown)
            n_components = grown.hyperparameters.n_components
            if not trial.score > best.score + margin:
                split = self._retune_rank(self._split_largest_components(previous, n_components))
                trial = split if split.score > trial.score else trial
            if trial.score > best.score + margin:
                best = trial
            elif previous is not best or n_components > _MAX_EXACT_SIZE:
                break
        return best

    def _retune_rank(self, trial: Trial[C]) -> Trial[C]:
        """Search the rank again after adding components, which may support a far lower one."""
        if "rank" not in self.auto_options:
            return trial
        margin, rank = self._margin / 2, trial.hyperparameters.rank
        if rank >= _MAX_EXACT_SIZE:
            low_rank = self.tune_shrinkage(self._fit_with_rank(trial, rank // 6))
            if low_rank.score > trial.score:
                return hill_climb(low_rank, self._step_rank, -margin, margin)
        return hill_climb(trial, self._step_rank, -margin, None)

    def _step_rank(self, trial: Trial[C], direction: int, exact: bool = False) -> Trial[C] | None:
        """Refit `trial` with the next rank in `direction`, or return None if there is none."""
        subsample, old_rank = self.validator.subsample, trial.hyperparameters.rank
        samples_per_component = subsample.n_unique // trial.hyperparameters.n_components
        max_rank = max(old_rank, min(subsample.x.shape[1] - 1, samples_per_component))
        rank = min(_get_next_size(old_rank, direction, exact), max_rank)
        return None if rank < 0 or rank == old_rank else self._fit_with_rank(trial, rank)

    def _fit_with_rank(self, trial: Trial[C], rank: int) -> Trial[C]:
        """Refit `trial` after resizing its factors to `rank` columns."""
        # Only factor analysis has an "auto" rank.
        family = typing.cast(FactorAnalysisFamily, self.validator.family.with_rank(rank))
        covariance: Any = trial.parameters.covariance
        covariance = family.resize_factor(covariance, self.validator.subsample.generator)
        parameters = trial.parameters._replace(covariance=covariance)
        hyperparameters = trial.hyperparameters._replace(rank=rank)
        return self.validator.fit_trial(hyperparameters, trial.scales, parameters)

    def _step_n_components(
        self, trial: Trial[C], direction: int, exact: bool = False
    ) -> Trial[C] | None:
        """Fit the next number of components in `direction`, or return None if there is none.

        The means of `trial` seed a new partition, and its rank and shrinkage carry over.
        """
        subsample, current = self.validator.subsample, trial.hyperparameters
        n_components = _get_next_size(current.n_components, direction, exact)
        if not 2 <= n_components <= min(subsample.n_unique, subsample.total_weight / 2):
            return None
        initializer = dataclasses.replace(
            self.initializer, shrinkage_target=current.shrinkage_target
        )
        first_fold_means = trial.parameters.mean[: current.n_components, :]
        labels = initializer.overcluster_and_prune(1, n_components, current.rank, first_fold_means)
        return self._fit_from_labels(trial, labels, n_components)

    def _split_largest_components(self, trial: Trial[C], n_components: int) -> Trial[C]:
        """Grow `trial` to `n_components` by splitting its largest components.

        Each of them gives the least probable third of its samples to a new component.
        """
        inliers, n_existing = self.initializer.subsample, trial.hyperparameters.n_components
        parameters = trial.select_most_balanced_model()
        log_joint = to_host(inliers.compute_log_joint(parameters, n_existing))[0]
        labels, sample_scores = log_joint.argmax(axis=0), log_joint.max(axis=0)
        largest_first = np.argsort(-np.bincount(labels, minlength=n_existing))
        for new_label, label in enumerate(largest_first[: n_components - n_existing], n_existing):
            members = np.flatnonzero(labels == label)
            least_probable = members[np.argsort(sample_scores[members])[: members.size // 3]]
            labels[least_probable] = new_label
        device_labels = indices_from_host(labels[None, :], inliers.x)
        return self._fit_from_labels(trial, device_labels, n_components)

    def _fit_from_labels(self, trial: Trial[C], labels: Array, n_components: int) -> Trial[C]:
        """Fit `n_components` from `labels` (1, n_samples), and tune the shrinkage.

        The other hyperparameters and the degrees of freedom start from those of `trial`.
        """
        inliers = self.initializer.subsample
        hyperparameters = trial.hyperparameters._replace(n_components=n_components)
        scales = self.initializer.compute_scales(labels, n_components)
        problem = self.validator.build_problem(hyperparameters, scales)
        inlier_mask = cast(inliers.weights > 0, inliers.x.dtype)[:, None]
        dataset = InMemoryDataset(inliers.x, problem.dataset.weights * inlier_mask)
        parameters = initialize_from_labels(
            dataclasses.replace(problem, dataset=dataset), labels, inliers, scales.within_cluster
        )
        if trial.parameters.df is not None:
            parameters = parameters.with_default_df(read_scalar(trial.parameters.df[0], 0))
        return self.tune_shrinkage(self.validator.fit_trial(hyperparameters, scales, parameters))


def _get_next_size(size: int, direction: int, exact: bool) -> int:
    """The size after `size` in `direction`: a step of 1 if `exact`, else a ratio of about 1.5."""
    if exact:
        return size + direction
    return size + max(1, size // 2) if direction > 0 else size - max(1, size // 3)


def hill_climb[C: CovarianceStructure](
    start: Trial[C], step: SearchStep[C], down_margin: float, up_margin: float | None
) -> Trial[C]:
    """Step down from `start` while each step beats the best score by more than `down_margin`.

    If the first step fails, step up in the same way with `up_margin`, unless that is None. A
    negative margin accepts a small loss.
    """
    current, best_score = start, start.score
    for direction, margin in ((-1, down_margin), (1, up_margin)):
        while margin is not None and (neighbor := step(current, direction)):
            if not neighbor.score > best_score + margin:
                break
            current = neighbor
            best_score = max(best_score, neighbor.score)
        if current is not start:
            break
    return current
