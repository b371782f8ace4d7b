"""Kalman filters built from `predict` and `posterior`, timed against filterpy."""

import numpy as np
from filterpy.kalman import KalmanFilter

import lrdgauss as lg

from . import synthetic_data
from .harness import Case, make_dtype_checker


def make_case(rng, dim, observation_dim, n_steps, n_tracks=None, share_cov=True):
    """A `Case` that filters `n_steps` observations and returns the final means and covariances.

    The model and the prior are constructed outside the timed calls.
    """
    batch = () if n_tracks is None else (n_tracks,)
    A = 0.98 * np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    H = rng.normal(size=(observation_dim, dim)) / np.sqrt(dim)
    P, Q, R = (
        synthetic_data.make_dense_parameters(rng, size, "float64")[1]
        for size in (dim, dim, observation_dim)
    )
    P = P if share_cov else P * rng.uniform(0.5, 2, (*batch, 1, 1))
    initial_mean = rng.normal(size=(*batch, dim))
    observations = rng.normal(size=(n_steps, *batch, observation_dim))
    motion = lg.LinearGaussian(A, lg.MvNormal(np.zeros(dim), Q / 100))
    sensor = lg.LinearGaussian(H, lg.MvNormal(np.zeros(observation_dim), R))
    prior, peer = lg.MvNormal(initial_mean, P), KalmanFilter(dim, observation_dim)
    peer.F, peer.H, peer.Q, peer.R = A, H, Q / 100, R

    def run_lrdgauss():
        state = prior
        for y in observations:
            state = sensor.posterior(motion.predict(state), y)
        return state.mean, state.cov()

    def run_filterpy():
        means, covs = np.empty_like(initial_mean), np.empty((*batch, dim, dim))
        for track in np.ndindex(batch):
            peer.x, peer.P = initial_mean[track], P if share_cov else P[track]
            for y in observations[:, *track]:
                peer.predict()
                peer.update(y)
            means[track], covs[track] = peer.x, peer.P
        return means, covs

    def check_agreement(actual, expected):
        for pair in zip(actual, expected, strict=True):
            make_dtype_checker("float64")(*pair)

    prefix = (
        ""
        if n_tracks is None
        else f"{n_tracks} tracks, {'shared cov' if share_cov else 'per-track cov'}, "
    )
    shape = f"{prefix}{dim} states, {observation_dim} observed, {n_steps} steps"
    return Case(shape, "float64", run_lrdgauss, {"filterpy": run_filterpy}, check_agreement)


def generate_kalman_filter_cases(rng):
    """Kalman filter"""
    single_track_shapes = [(4, 2, 100), (30, 6, 50), (200, 20, 20), (200, 100, 20)]
    for *shape, _ in synthetic_data.perturb_shapes(rng, single_track_shapes, ["float64"]):
        yield make_case(rng, *shape)
    for share_cov in (True, False):
        ((n_tracks, _),) = synthetic_data.perturb_shapes(rng, [(10_000,)], ["float64"])
        yield make_case(rng, 4, 2, 3, n_tracks, share_cov)


JOBS = {
    "kalman_filter": generate_kalman_filter_cases,
}
