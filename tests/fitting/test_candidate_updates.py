"""Truncated EM changes its candidate components only in `update_candidates`."""

import numpy as np
import pytest

import lrdgauss as lg
from lrdgauss._fitting.data.dataset import InMemoryDataset
from lrdgauss._fitting.em import truncated
from lrdgauss._fitting.em.candidates import MIN_CANDIDATES, CandidateSets
from lrdgauss._fitting.em.full_covariance import FullCovarianceFamily
from lrdgauss._fitting.em.parameters import MixtureParameters

pytestmark = pytest.mark.only("numpy")


@pytest.mark.parametrize(("max_bound_error", "expected_float32"), [(np.inf, True), (0.0, False)])
def test_only_update_candidates_changes_candidates(
    backend, monkeypatch, max_bound_error, expected_float32
):
    monkeypatch.setattr(truncated, "_MAX_BOUND_ERROR", max_bound_error)
    n_components, n_samples, dim = 50, 200, 2
    rng = np.random.default_rng(0)
    means = 20.0 * np.arange(n_components)[:, None] * np.ones(dim)
    labels = np.arange(n_samples) % n_components
    x = means[labels] + rng.normal(size=(n_samples, dim))
    mixture = lg.Mixture(np.full(n_components, 1 / n_components), lg.MvNormal(means, np.eye(dim)))
    family = FullCovarianceFamily(dim)
    candidates = CandidateSets.from_all_components(n_samples, n_components, rng)
    problem = truncated.TruncatedEMProblem(
        family,
        n_components,
        InMemoryDataset(x),
        total_weight=n_samples,
        has_missing=False,
        variance_floor=np.full(dim, 1e-6),
        candidates=candidates,
    )
    rng_state = rng.bit_generator.state

    state = problem.evaluate_parameters(MixtureParameters.from_mixture(mixture, family))
    assert state.objective == pytest.approx(mixture.logpdf(x).mean(), rel=1e-12)
    assert not candidates.labels.any()
    assert candidates.component_indices.tolist() == [list(range(n_components))]
    assert candidates.use_float32
    assert rng.bit_generator.state == rng_state

    problem.update_candidates(state)
    np.testing.assert_array_equal(candidates.labels, labels)
    assert candidates.component_indices.shape == (n_components, MIN_CANDIDATES)
    assert candidates.use_float32 is expected_float32
