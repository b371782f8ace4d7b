"""Bayesian regression and a Kalman filter, both from `LinearGaussian`."""

import matplotlib.pyplot as plt
import numpy as np

import lrdgauss as lg
from lrdgauss import plot


def run_regression(rng, ax):
    """Choose a polynomial's degree by its evidence, and predict with the posterior."""
    x, grid = rng.uniform(-1, 1, 25), np.linspace(-1.2, 1.2, 100)
    y = 2 * x**3 - x + rng.normal(0, 0.1, x.size)

    def create_measurement_model(points, degree):
        noise = lg.MvNormal(np.zeros(points.size), 0.1**2 * np.eye(points.size))
        return lg.LinearGaussian(np.vander(points, degree + 1), noise)

    def create_prior(degree):
        return lg.MvNormal(np.zeros(degree + 1), 4 * np.eye(degree + 1))

    def compute_log_evidence(degree):
        return create_measurement_model(x, degree).predict(create_prior(degree)).logpdf(y)

    degree = max(range(8), key=compute_log_evidence)
    print(f"Degree with the highest evidence: {degree}")
    coefficients = create_measurement_model(x, degree).posterior(create_prior(degree), y)
    prediction = create_measurement_model(grid, degree).predict(coefficients)
    plot.bands(prediction, grid, label="prediction", ax=ax)
    ax.plot(x, y, "k.", label="data")
    ax.set(title="Bayesian regression", xlabel="x", ylabel="y")
    ax.legend()


def run_kalman_filter(rng, ax):
    """Track position and velocity from noisy positions."""
    process_noise = lg.MvNormal([0, 0], 0.02 * np.array([[1 / 3, 1 / 2], [1 / 2, 1]]))
    motion = lg.LinearGaussian([[1, 1], [0, 1]], process_noise)
    sensor = lg.LinearGaussian([[1, 0]], lg.MvNormal([0], [[4]]))

    estimate = lg.MvNormal([0, 0], [[9, 0], [0, 0.1]])
    state, history = estimate.sample(rng=rng), []
    for _ in range(60):
        state = motion.A @ state + motion.noise.sample(rng=rng)
        measurement = sensor.A @ state + sensor.noise.sample(rng=rng)
        estimate = sensor.posterior(motion.predict(estimate), measurement)  # predict, then update
        history.append([state[0], measurement[0], estimate.mean[0], estimate.variance[0]])

    true_positions, measurements, means, variances = np.transpose(history)
    print(f"RMSE of the measurements: {np.sqrt(np.mean((measurements - true_positions) ** 2)):.2f}")
    print(f"RMSE of the filter: {np.sqrt(np.mean((means - true_positions) ** 2)):.2f}")
    plot.bands((means, variances), label="filter", ax=ax)
    ax.plot(measurements, "k.", label="readings")
    ax.plot(true_positions, "C1--", label="truth")
    ax.set(title="Kalman filter", xlabel="step", ylabel="position")
    ax.legend()


def main():
    rng = np.random.default_rng(0)
    figure, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    run_regression(rng, left_ax)
    run_kalman_filter(rng, right_ax)
    figure.savefig("bayes.png", dpi=90)
    print("Wrote bayes.png")


if __name__ == "__main__":
    main()
