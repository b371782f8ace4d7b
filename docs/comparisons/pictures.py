"""Save the derivations' figures in the working directory, each under its derivation's name."""

import matplotlib.pyplot as plt
import numpy as np

import lrdgauss as lg
from lrdgauss import plot

GAUSSIAN = lg.MvNormal([0, 0], [[3, 1.2], [1.2, 1]])
AXIS_LABELS = {"xlabel": "$x_1$", "ylabel": "$x_2$"}


def plot_mode(figure):
    ax = plot.surface(GAUSSIAN, ax=figure.add_subplot(projection="3d"))
    ax.set(title="One peak, at the mean", **AXIS_LABELS)


def plot_uncorrelated_dependent(figure):
    t, ax = lg.MvNormal([0], [[1]]).sample(300, rng=0), figure.add_subplot()
    ax.scatter(t, t**2 - 1, s=6)
    ax.set(title="No covariance, and no independence", xlabel="$t$", ylabel="$y$")


def plot_eigen(figure):
    ax = plot.ellipses(GAUSSIAN, [0.25, 0.5, 0.95], ax=figure.add_subplot())
    ax.set(title="Level sets, with axes along the eigenvectors", aspect="equal", **AXIS_LABELS)


def plot_conditional(figure):
    ax, top_ax, _ = plot.joint(GAUSSIAN, given=2, ax=figure.add_subplot())
    ax.set(**AXIS_LABELS)
    top_ax.set_title("The marginals, and the slice at $x_1 = 2$")


def plot_linear_gaussian_posterior(figure):
    posterior = lg.LinearGaussian([[1, 1]], lg.MvNormal([0], [[0.2]])).posterior(GAUSSIAN, [3])
    ax = plot.ellipses(GAUSSIAN, principal_axes=False, label="prior", ax=figure.add_subplot())
    plot.ellipses(posterior, principal_axes=False, color="C1", label="posterior", ax=ax)
    ax.axline((2, 1), slope=-1, color="0.3", linestyle=":", label="$Ax = y$")
    ax.set(title="A noisy measurement of the sum", **AXIS_LABELS)
    ax.legend()


def plot_low_rank_sampling(figure):
    g, ax = lg.LRDMvNormal([0, 0], [[2], [1]], [0.3, 0.1]), figure.add_subplot()
    ax.scatter(*g.sample(400, rng=0).T, s=5, label="draws")
    ax.axline((0, 0), (2, 1), color="C1", label=r"$\mu + F\zeta$")
    ax.set(
        title="The factor spans a line, and the noise thickens it", aspect="equal", **AXIS_LABELS
    )
    ax.legend()


def plot_em_lower_bound(figure):
    x, means, ax = np.array([-1, 0, 2, 3, 4])[:, None], np.linspace(0, 6, 61), figure.add_subplot()
    log_densities = np.array([lg.MvNormal([[0], [m]], [[1]]).logpdf(x[:, None]) for m in means])
    log_joint = log_densities - np.log(2)
    log_likelihood = np.logaddexp.reduce(log_joint, axis=2, keepdims=True)
    log_responsibilities = (log_joint - log_likelihood)[5]
    ax.plot(means, log_likelihood.sum(axis=(1, 2)), label=r"$\sum \log f$")
    bound = np.sum(np.exp(log_responsibilities) * (log_joint - log_responsibilities), axis=(1, 2))
    ax.plot(means, bound, label=r"$\sum B$")
    ax.axvline(means[5], color="0.3", linestyle=":", label="the E-step's parameters")
    ax.set(title="The bound touches the likelihood", xlabel="one component's mean", ylim=(-25, -9))
    ax.legend()


def plot_student_density(figure):
    g, x, ax = lg.MvNormal([0], [[1]]), np.linspace(-6, 6, 200)[:, None], figure.add_subplot()
    for df in (2, 8):
        ax.plot(x, lg.StudentT(g, df).logpdf(x), label=rf"$\nu = {df}$")
    ax.plot(x, g.logpdf(x), color="0.3", label="Gaussian")
    ax.set(title="Heavier tails", xlabel="$x$", ylabel="log-density", ylim=(-12, 0))
    ax.legend()


PLOT_FUNCTIONS = {
    "mode": plot_mode,
    "uncorrelated-dependent": plot_uncorrelated_dependent,
    "eigen": plot_eigen,
    "conditional": plot_conditional,
    "linear-gaussian-posterior": plot_linear_gaussian_posterior,
    "low-rank-sampling": plot_low_rank_sampling,
    "em-lower-bound": plot_em_lower_bound,
    "student-density": plot_student_density,
}

if __name__ == "__main__":
    for derivation_name, plot_function in PLOT_FUNCTIONS.items():
        plot_function(figure := plt.figure(figsize=(5.5, 4), layout="tight"))
        figure.savefig(f"{derivation_name}.png", dpi=85)
        plt.close(figure)
