"""The spiked identities, evaluated directly on the scale S, the basis U and the core C.

These are not public, so each test starts from a low-rank prior that is spiked with a known
basis, F = S U B and D = S², and measures it inside that basis.
"""

import numpy as np

import lrdgauss as lg

from . import cases
from .claim_decorator import covers
from .exact import evaluate_exact

DIM = cases.SPIKED_DIM


def make_spiked_posterior(context):
    """A spiked Gaussian, and its exact S, U and C. Powers of two keep the inputs exact."""
    S = 2 ** np.round(np.log2(context.draw_column_scale(DIM)))
    U = np.zeros((DIM, 2))
    U[:4], U[6] = [[0.5, 0], [-0.5, 0], [0.5, 0], [0.5, 0]], [0, 1]
    B = context.round_to_dtype([[context.draw_near_one()], [0]])
    H = context.round_to_dtype(context.draw_normal(1, 2))
    C = evaluate_exact("woodbury", F=B, D=np.ones(2))["cov"]
    N = context.round_to_dtype([[context.get_min_variance("root")]])
    update = evaluate_exact("spiked-update", S=S, U=U, C=C, H=H, Psi=N)
    prior = lg.LRDMvNormal(*map(context.to_backend, (np.zeros(DIM), S[:, None] * U @ B, S**2)))
    model = lg.LinearGaussian(
        context.to_backend(update["A"]), lg.MvNormal(context.to_backend([0]), context.to_backend(N))
    )
    posterior = model.posterior(prior, context.to_backend([1]))
    assert type(posterior) is lg.Gaussian
    context.assert_moments_close(posterior, update["gain"][:, 0], update["cov"])
    return posterior, S, U, update["core"]


@covers(
    "LinearGaussian.posterior Gaussian.precision Gaussian.logdet Distribution.marginal",
    "spiked-structure spiked-update spiked-marginal",
    kinds=cases.SPIKED_KINDS,
)
def test_spiked_forms(context):
    gaussian, S, U, C = make_spiked_posterior(context)
    values = evaluate_exact("spiked-structure", S=S, U=U, C=C)
    context.assert_matrix_close(gaussian.precision(), values["precision"])
    context.assert_log_close(gaussian.logdet(), values["logdet"], DIM)
    keep = [6, 1, 4]
    marginal_values = evaluate_exact("spiked-marginal", S1=S[keep], Q=np.eye(3), T=U[keep], C=C)
    context.assert_matrix_close(gaussian.marginal(keep).cov(), marginal_values["cov"])


@covers("LinearGaussian.posterior", "spiked-update", kinds=cases.SPIKED_KINDS)
def test_repeated_directions(context):
    """Two rows measure one new direction, and then measure it again."""
    dim = 12
    S = 2 ** np.round(np.log2(context.draw_column_scale(dim)))
    U = np.zeros((dim, 2))
    U[:4, 0] = 0.5
    U[4:8, 1] = [0.5, -0.5, 0.5, 0.5]
    H = np.array([[1, 1], [0, 2]])
    N = context.round_to_dtype(np.diag(context.draw_near_one(2)))
    state = lg.LRDMvNormal(*map(context.to_backend, (np.zeros(dim), S[:, None] * U[:, :1], S**2)))
    core = np.diag([2, 1])
    for _ in range(2):
        update = evaluate_exact("spiked-update", S=S, U=U, C=core, H=H, Psi=N)
        noise = lg.MvNormal(context.to_backend([0, 0]), context.to_backend(N))
        core = update["core"]
        state = lg.LinearGaussian(context.to_backend(update["A"]), noise).posterior(
            state, context.to_backend([0, 0])
        )
        context.assert_matrix_close(state.cov(), update["cov"])
        assert "rank=2" in repr(state)


@covers("kl_divergence", "spiked-trace", kinds=cases.SPIKED_KINDS)
def test_spiked_trace(context):
    context.scale_decades, context.severity = 1, 0.0
    p, S, U, C = make_spiked_posterior(context)
    q, S_q, U_q, C_q = make_spiked_posterior(context)
    trace = evaluate_exact("spiked-trace", S=S, U=U, C=C, S_q=S_q, U_q=U_q, C_q=C_q)["trace"]
    other_terms = q.squared_mahalanobis(p.mean) + q.logdet() - p.logdet() - DIM
    context.assert_log_close(2 * lg.kl_divergence(p, q) - other_terms, trace, DIM)
