"""The multivariate Gaussian in four pictures: density, axes, conditioning and Bayes' rule."""

import matplotlib.pyplot as plt

import lrdgauss as lg
from lrdgauss import plot


def main():
    figure = plt.figure(figsize=(9, 7.5), layout="tight")
    gaussian = lg.MvNormal([0, 0], [[3, 1.2], [1.2, 1]])

    ax = plot.surface(gaussian, ax=figure.add_subplot(221, projection="3d"))
    ax.set(title="One peak, at the mean", xlabel="$x_0$", ylabel="$x_1$")

    ax = plot.ellipses(gaussian, [0.5, 0.95], ax=figure.add_subplot(222))
    ax.scatter(*gaussian.sample(200, rng=0).T, s=4, color="0.3")
    ax.set(title="50% and 95%, along the eigenvectors", xlabel="$x_0$", ylabel="$x_1$")
    ax.set_aspect("equal", adjustable="datalim")

    ax, top_ax, _ = plot.joint(gaussian, given=2, ax=figure.add_subplot(223))
    ax.set(xlabel="$x_0$", ylabel="$x_1$")
    top_ax.set_title("Marginals and conditionals are Gaussian")
    conditional = gaussian.condition([0], [2])
    print(f"Mean of x1 given x0 = 2: {conditional.mean[0]:.2f}")
    print(f"Variance of x1 given x0 = 2: {conditional.variance[0]:.2f}")

    sensor = lg.LinearGaussian([[1, 1]], lg.MvNormal([0], [[0.2]]))
    ax = plot.ellipses(gaussian, principal_axes=False, label="prior", ax=figure.add_subplot(224))
    posterior = sensor.posterior(gaussian, [3])
    plot.ellipses(posterior, principal_axes=False, color="C1", label="posterior", ax=ax)
    ax.axline((2, 1), slope=-1, color="0.3", linestyle=":", label="$x_0 + x_1 = 3$")
    ax.set(title="So is the posterior after a noisy sum", xlabel="$x_0$", ylabel="$x_1$")
    ax.legend()

    figure.savefig("lecture.png", dpi=85)
    print("Wrote lecture.png")


if __name__ == "__main__":
    main()
