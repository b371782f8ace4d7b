r"""Maximum likelihood

The rows of $X$ are samples, and the diagonal matrix $W$ contains their weights. In EM these
are the sample weights times one component's responsibilities.
"""

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    Expr,
    Kind,
    LogDet,
    Trace,
    block_diagonal,
    diagonal,
    matrix,
    named,
    outer,
    positive_definite,
    positive_scalars,
    sizes,
    stack,
    vector,
)
from .density import gaussian
from .information import KL
from .notation import GIBBS_INEQUALITY, LOG_2PI, Normal, Sigma, mu, n


class WeightedData:
    """The data matrix `X`, its sample `weights` and their statistics, subscripted with `label`."""

    def __init__(self, X: Expr, weights: Expr, ones: Expr, label: str = "") -> None:
        label = f"_{{{label}}}" if label else ""
        self.X, self.weights, self.ones = X, weights, ones
        self.weight = named(f"w{label}", Trace(ones.T @ weights @ ones))
        self.mean = named(rf"\bar x{label}", X.T @ weights @ ones / self.weight)
        self.cov = named(f"S{label}", self.compute_scatter(self.mean) / self.weight)

    def subtract_center(self, center: Expr) -> Expr:
        return self.X - self.ones @ center.T

    def compute_scatter(self, center: Expr) -> Expr:
        return self.subtract_center(center).T @ self.weights @ self.subtract_center(center)


def create_weighted_data(label: str = "") -> WeightedData:
    """Create symbolic weighted data whose variable names end in `label`."""
    n_samples = sizes(f"N{label}")
    ones = vector(rf"\mathbf{{1}}_{{N{label}}}", n_samples, Kind.ONES)
    return WeightedData(
        matrix(f"X{label}", n_samples, n), diagonal(f"W{label}", n_samples), ones, label
    )


data = create_weighted_data()
fitted = Normal(data.mean, data.cov)
weighted_distance_sum = Trace(
    data.weights @ data.subtract_center(mu) @ Sigma.I @ data.subtract_center(mu).T
)
log_likelihood = named(
    r"\ell", -(data.weight * (n * LOG_2PI + LogDet(Sigma)) + weighted_distance_sum) / 2
)

MAXIMUM_LIKELIHOOD = Derivation(
    "maximum-likelihood",
    "The maximum-likelihood mean and covariance",
    r"The weighted log-likelihood $\ell$ is maximised at $\mu = \bar x$ and $\Sigma = S$, "
    "provided that $S$ is positive definite. The divisor is the total weight, without Bessel's "
    "correction. With responsibilities as weights this is the M-step for a dense component.",
    [
        Step(
            r"The scatter about $\mu$ is the scatter about the sample mean plus a shift.",
            data.compute_scatter(mu),
            data.weight * (data.cov + outer(data.mean - mu)),
        ),
        Step(
            r"So the data enter only through $w$, $\bar x$ and $S$. The only term that depends on "
            "the parameters is a KL divergence from the fitted Gaussian, and the maximum is "
            "where that is zero.",
            log_likelihood,
            data.weight * gaussian.average_logpdf(fitted),
            -data.weight * named(r"H(\bar x, S)", fitted.entropy())
            - data.weight
            * named(r"\mathrm{KL}(\bar x, S \,\|\, \mu, \Sigma)", fitted.kl(gaussian)),
        ),
    ],
    results={
        "weight": data.weight,
        "mean": data.mean,
        "cov": data.cov,
        "log_likelihood": log_likelihood,
    },
    operations=["MixtureEstimator.fit", "EM"],
    uses=[KL],
    cites=[GIBBS_INEQUALITY],
)

S, (nu, w) = positive_definite("S", n), positive_scalars("nu w")
batch1, batch2 = create_weighted_data("1"), create_weighted_data("2")
merged = WeightedData(
    named("X", stack(batch1.X, batch2.X)),
    named("W", block_diagonal(batch1.weights, batch2.weights)),
    named(r"\mathbf{1}", stack(batch1.ones, batch2.ones)),
)
c, c_new = vector("c", n), vector("c_new", n)
center_shift = named("d", c - c_new)
first_moment = named("s_1", batch1.subtract_center(c).T @ batch1.weights @ batch1.ones)
mean_difference = named(r"\Delta", batch2.mean - batch1.mean)
merged_mean = batch1.mean + batch2.weight / merged.weight * mean_difference
merged_scatter = (
    batch1.weight * batch1.cov
    + batch2.weight * batch2.cov
    + batch1.weight * batch2.weight / merged.weight * outer(mean_difference)
)

MERGE = Derivation(
    "merging-statistics",
    "Merging the statistics of batches of samples",
    "Statistics accumulated about different centres combine exactly, so each batch may use a "
    "centre near its own samples, which avoids cancellation.",
    [
        Step(
            "Shifting a batch's centre needs only its weight and first moment.",
            batch1.compute_scatter(c_new),
            batch1.compute_scatter(c)
            + first_moment @ center_shift.T
            + center_shift @ first_moment.T
            + batch1.weight * outer(center_shift),
        ),
        Step("The weights of two batches add.", merged.weight, batch1.weight + batch2.weight),
        Step("The mean moves toward the mean of the second batch.", merged.mean, merged_mean),
        Step(
            "About a common centre the scatter matrices add. About the batch means, the "
            "difference of the means adds a term.",
            merged.compute_scatter(merged.mean),
            batch1.compute_scatter(merged.mean) + batch2.compute_scatter(merged.mean),
            merged_scatter,
        ),
        Step("Divide by the weight.", merged.cov, merged_scatter / merged.weight),
    ],
    results={"weight": merged.weight, "mean": merged_mean, "cov": merged_scatter / merged.weight},
    known_as=["parallel variance", "Welford's update"],
    operations=["MixtureEstimator.fit", "EM.partial_fit"],
)

previous, new_batch = Normal(vector("m0", n), positive_definite("S0", n)), Normal(vector("m", n), S)
mean_shift = named(r"\Delta", new_batch.mean - previous.mean)
updated = Normal(
    named("m_+", previous.mean + w / (nu + w) * mean_shift),
    named("S_+", (nu * previous.cov + w * S + nu * w / (nu + w) * outer(mean_shift)) / (nu + w)),
)
merged_weight = named("w_+", nu + w)

INCREMENTAL_UPDATE = Derivation(
    "streaming-update",
    "The incremental M-step",
    r"A fitted component $\mathcal{N}(m_0, S_0)$ summarises the $\nu$ samples that it was fitted "
    "to. With new samples of total weight $w$, mean $m$ and covariance $S$, the M-step is the "
    "usual one for samples of mean $m_+$ and covariance $S_+$.",
    [
        Step(
            "The two log-likelihoods add up to that of the merged samples.",
            nu * gaussian.average_logpdf(previous) + w * gaussian.average_logpdf(new_batch),
            merged_weight * gaussian.average_logpdf(updated),
        )
    ],
    results={"weight": merged_weight, "mean": updated.mean, "cov": updated.cov},
    operations=["EM.partial_fit", "FactorEM.partial_fit"],
)

DERIVATIONS = [MAXIMUM_LIKELIHOOD, MERGE, INCREMENTAL_UPDATE]
