"""The geometry of each plot matches its distribution."""

import datetime
import importlib
import io
import sys
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import lrdgauss as lg
from lrdgauss import plot
from tests.fitting.synthetic_data import make_mixture_data

MEAN = np.array([1.0, -2.0])
COV = np.array([[3.0, 1.25], [1.25, 1.0]])
GAUSSIAN = lg.MvNormal(MEAN, COV)
MIXTURE = lg.Mixture([1, 3], lg.MvNormal([[0, 0], [8, 2]], np.eye(2)))


@pytest.fixture(autouse=True)
def _close_figures():
    plt.switch_backend("agg")
    plt.close("all")
    yield
    plt.close("all")


@pytest.fixture
def gaussian(backend):
    return lg.MvNormal(backend.array(MEAN), backend.array(COV))


def compute_enclosed_probability(points):
    """Return the probability inside the level set of `GAUSSIAN` through each of `points`."""
    centered = points - MEAN
    return stats.chi2(2).cdf(np.sum(centered @ np.linalg.inv(COV) * centered, axis=-1))


def get_band_edges(band):
    """The lower and upper edge of a filled band, from left to right."""
    x, y = band.get_paths()[0].vertices.T
    return np.transpose(
        [(y[x == x_value].min(), y[x == x_value].max()) for x_value in np.unique(x)]
    )


def test_contours_enclose_their_probabilities(gaussian):
    paths = plot.contours(gaussian, [0.9, 0.3, 0.9999]).collections[0].get_paths()
    for path, probability in zip(paths, [0.9999, 0.9, 0.3], strict=True):
        assert_allclose(compute_enclosed_probability(path.vertices), probability, atol=0.01)
        assert_allclose(path.vertices[0], path.vertices[-1])


def test_contours_resolve_distant_low_variance_components():
    centers = np.array([[0, 0], [1e4, 1e4]])
    mixture = lg.Mixture([1, 1], lg.MvNormal(centers, np.eye(2)))
    points = plot.contours(mixture, 0.5).collections[0].get_paths()[0].vertices
    distances = np.linalg.norm(points[:, None] - centers, axis=-1)
    assert_allclose(distances.min(axis=1), np.sqrt(2 * np.log(2)), rtol=0.02)
    assert set(distances.argmin(axis=1)) == {0, 1}


def test_surface_height_equals_peak_density(gaussian):
    ax = plot.surface(gaussian)
    peak = stats.multivariate_normal(MEAN, COV).pdf(MEAN)
    assert_allclose(ax.zz_dataLim.intervalx, [0, peak], atol=0.01 * peak)
    assert_allclose(ax.xy_dataLim.get_points().mean(axis=0), MEAN)


def test_ellipses_enclose_their_probabilities_and_axes_are_eigenvectors(gaussian):
    inner, outer, *axis_segments = (line.get_xydata() for line in plot.ellipses(gaussian).lines)
    assert_allclose(compute_enclosed_probability(inner), 0.5)
    assert_allclose(compute_enclosed_probability(outer), 0.95)
    for endpoints, variance in zip(axis_segments, np.linalg.eigvalsh(COV)[::-1], strict=True):
        assert_allclose(compute_enclosed_probability(endpoints), 0.95)
        assert_allclose(
            COV @ (endpoints[1] - endpoints[0]), variance * (endpoints[1] - endpoints[0])
        )


def test_joint_draws_both_marginals_and_the_conditional(gaussian):
    main_ax, top_ax, right_ax = plot.joint(gaussian, given=4)
    x, density = top_ax.lines[0].get_data()
    assert_allclose(density, stats.norm(1, np.sqrt(3)).pdf(x))
    references = stats.norm(-2, 1), stats.norm(-2 + 1.25, np.sqrt(1 - 1.25**2 / 3))
    for line, reference in zip(right_ax.lines, references, strict=True):
        density, y = line.get_data()
        assert_allclose(density, reference.pdf(y))
        assert np.trapezoid(density, y) > 0.999
    assert_array_equal(main_ax.lines[0].get_xdata(), [4, 4])
    assert (top_ax.get_xlim(), right_ax.get_ylim()) == (main_ax.get_xlim(), main_ax.get_ylim())


def test_components_and_assigned_points_have_same_color(backend):
    X = backend.array([[0, 1], [9, 2], [np.nan, 0], [7, 2]])
    ax = plot.components(MIXTURE.to(backend.xp, device=backend.device), X, 0.5)
    expected = zip([[0, 0], [8, 2]], [[[0, 1]], [[9, 2], [7, 2]]], strict=True)
    for scatter, line, (center, points) in zip(ax.collections, ax.lines, expected, strict=True):
        assert_array_equal(scatter.get_offsets(), points)
        assert_allclose(np.linalg.norm(line.get_xydata() - center, axis=1), np.sqrt(2 * np.log(2)))
        assert_allclose(
            scatter.get_facecolor()[0, :3], plt.matplotlib.colors.to_rgb(line.get_color())
        )


@pytest.mark.parametrize("input_format", ["batch", "curve", "pair"])
def test_bands_are_quantiles_sorted_by_x(backend, input_format):
    means = backend.array([5, 1, 3])
    variances = backend.array([9, 1, 4])
    prediction = {
        "batch": lg.MvNormal(means[:, None], variances[:, None, None]),
        "curve": lg.LRDMvNormal(means, backend.array(np.empty((3, 0))), variances),
        "pair": (means, variances),
    }[input_format]
    ax = plot.bands(prediction, backend.array([30, 10, 20]), 0.9)
    assert_allclose(ax.lines[0].get_xydata(), [[10, 1], [20, 3], [30, 5]])
    assert_allclose(
        get_band_edges(ax.collections[0]), stats.norm([1, 3, 5], [1, 2, 3]).interval(0.9)
    )


def test_mixture_bands_are_mixture_quantiles():
    prediction = MIXTURE.condition([0], [[0], [3.8], [4], [8]])
    ax = plot.bands(prediction, probabilities=0.8)
    edge_cdf = np.sum(
        prediction.weights * stats.norm([0, 2]).cdf(get_band_edges(*ax.collections)[..., None]), -1
    )
    assert_allclose(edge_cdf, [[0.1] * 4, [0.9] * 4])
    assert_allclose(ax.lines[0].get_ydata(), prediction.mean[:, 0])


def test_bands_have_zero_width_at_observed_values_and_accept_dates():
    days = np.array(["2020-01-01", "2020-01-02"], dtype="datetime64[D]")
    ax = plot.bands(GAUSSIAN.impute([2, np.nan]), days)
    assert_array_equal(get_band_edges(ax.collections[0])[:, 0], [2, 2])
    assert_array_equal(ax.lines[0].get_xdata(), days)


@pytest.mark.parametrize("df", [0.7, 4])
def test_student_t_plots_use_student_t_quantiles(df):
    student_t = lg.StudentT(lg.MvNormal([0, 0], np.eye(2)), df)
    radius = np.sqrt(df * (0.05 ** (-2 / df) - 1))
    [path] = plot.contours(student_t, 0.95).collections[0].get_paths()
    np.testing.assert_allclose(np.linalg.norm(path.vertices, axis=1), radius, rtol=0.15)
    np.testing.assert_allclose(
        plot.ellipses(student_t, 0.95).lines[0].get_xdata().max(), radius, 1e-3
    )
    ax = plot.bands(student_t, probabilities=0.9)
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(
        stats.t.ppf(0.95, df)
    )
    assert_array_equal(ax.lines[0].get_ydata(), [0, 0])
    mixture = lg.Mixture([1, 1], [student_t, student_t.affine(np.eye(2), [5, 5])])
    assert len(plot.components(mixture).patches) == 2
    assert len(plot.joint(mixture, given=1)[2].lines) == 2


def test_convergence_draws_the_history():
    fitted = lg.EM(2, random_state=0).fit(MIXTURE.sample(100, rng=0))
    line = plot.convergence(fitted, label="run").lines[0]
    assert_array_equal(line.get_xydata(), list(enumerate(fitted.history_, 1)))
    assert line.get_label() == "run"


@pytest.mark.parametrize("option", ["n_components", "rank", "shrinkage"])
def test_selection_draws_best_score_per_value_and_selected_value(option):
    fitted = lg.FactorEM("auto", "auto", random_state=0).fit(make_mixture_data(n_components=3)[0])
    score_line, selected_line = plot.selection(fitted, option).lines
    best_scores = pd.DataFrame(fitted.trials_).groupby(option).score.max()
    assert_array_equal(score_line.get_xydata(), list(best_scores.items()))
    assert selected_line.get_xdata()[0] == getattr(fitted, f"{option}_")
    with pytest.raises(ValueError, match="varied"):
        plot.selection(fitted, "tol")
    with pytest.raises(ValueError, match="no trials"):
        plot.selection(lg.EM().fit(make_mixture_data()[0]))


@pytest.mark.parametrize(
    "name", ["bands", "components", "contours", "ellipses", "joint", "surface"]
)
def test_ax_argument_is_used(name):
    figure = plt.figure()
    ax = figure.add_subplot(projection="3d" if name == "surface" else None)
    returned_axes = getattr(plot, name)(GAUSSIAN if name == "ellipses" else MIXTURE, ax=ax)
    figure.canvas.draw()
    assert (returned_axes[0] if name == "joint" else returned_axes) is ax
    assert ax.has_data()
    assert plt.get_fignums() == [figure.number]


@pytest.mark.parametrize(
    ("plot_function", "arguments", "error", "message"),
    [
        (plot.contours, [lg.MvNormal(np.zeros(3), np.eye(3))], ValueError, "dim 3; take marginal"),
        (plot.surface, [GAUSSIAN.marginal([0])], ValueError, "must have dim 2, got dim 1"),
        (plot.joint, [lg.MvNormal(np.zeros((3, 2)), COV)], ValueError, r"batch_shape \(3,\)"),
        (plot.joint, [GAUSSIAN, [1, 2]], ValueError, "given must be one finite number"),
        (plot.contours, [COV], TypeError, "StudentT or Mixture, got ndarray"),
        (plot.contours, [GAUSSIAN, 95], ValueError, "probabilities must lie strictly between"),
        (plot.ellipses, [GAUSSIAN, []], ValueError, "probabilities must lie strictly between"),
        (plot.ellipses, [MIXTURE], TypeError, "for a mixture use components"),
        (plot.components, [lg.EM()], TypeError, "estimator's mixture_"),
        (
            plot.components,
            [MIXTURE, np.zeros((4, 3))],
            ValueError,
            r"\(n_samples, 2\), got \(4, 3\)",
        ),
        (plot.bands, [lg.MvNormal(np.zeros((3, 2)), COV)], ValueError, "dim 1 and one batch axis"),
        (plot.bands, [GAUSSIAN, [1, 2, 3]], ValueError, r"x must have shape \(2,\)"),
        (plot.bands, [([0, 0], [1])], ValueError, "means and variances of shape"),
        (plot.bands, [([0], [-1])], ValueError, "must not be negative"),
        (plot.convergence, [lg.EM()], TypeError, "must be a fitted"),
        (plot.selection, [lg.EM()], TypeError, "must be a fitted"),
    ],
)
def test_invalid_input_raises_before_creating_figure(plot_function, arguments, error, message):
    with pytest.raises(error, match=message):
        plot_function(*arguments)
    assert plt.get_fignums() == []


def test_surface_requires_3d_axes():
    with pytest.raises(TypeError, match='projection="3d"'):
        plot.surface(GAUSSIAN, ax=plt.gca())


def test_missing_matplotlib_error_names_install_command(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("lrdgauss.plot")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[plot\]"'):
        importlib.import_module("lrdgauss.plot")


def test_feature_names_label_axes_and_align_data():
    gaussian = lg.MvNormal({"rain": 0, "wind": 10}, np.eye(2))
    frame = pd.DataFrame({"wind": [9.0, 11], "rain": [1.0, -1]})
    scatter_ax = plot.components(lg.Mixture([1], [gaussian]), frame)
    for ax in (
        plot.contours(gaussian),
        plot.surface(gaussian),
        plot.ellipses(gaussian),
        plot.joint(gaussian)[0],
        scatter_ax,
    ):
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("rain", "wind")
    np.testing.assert_array_equal(scatter_ax.collections[0].get_offsets(), [[1, 9], [-1, 11]])
    assert plot.joint(gaussian, given=2)[2].lines[1].get_label() == "given rain = 2"
    assert plot.bands(gaussian.condition(frame[["rain"]])).get_ylabel() == "wind"
    assert [tick.get_text() for tick in plot.bands(gaussian).get_xticklabels()] == ["rain", "wind"]
    line = plot.bands(gaussian, pd.Series({"wind": 1, "rain": 2})).lines[0]
    np.testing.assert_array_equal(line.get_xydata(), [[1, 10], [2, 0]])


def test_single_component_mixture_is_drawn_as_its_component():
    gaussian = lg.LRDMvNormal({"tall": 0, "heavy": 0}, [[3], [-40]], [16, 900])
    for model in (lg.Mixture([1], [gaussian]), lg.Mixture([1], [lg.StudentT(gaussian, 4)])):
        ax = plot.loadings(model)
        np.testing.assert_allclose(ax.images[0].get_array(), [[0.6], [-0.8]])
        assert [label.get_text() for label in ax.get_yticklabels()] == ["tall", "heavy"]
        assert plot.ellipses(model).get_xlabel() == "tall"
    with pytest.raises(ValueError, match="one low-rank distribution"):
        plot.loadings(lg.Mixture([1, 1], [gaussian, gaussian]))
    with pytest.raises(ValueError, match="invertible"):
        plot.contours(lg.MvNormal([0, 0], np.ones((2, 2)), allow_singular=True))


def render_texts(figure):
    """The strings in an SVG rendering of `figure`. Mathtext appears as separate glyphs."""
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.StringIO(), format="svg")
    elements = ElementTree.fromstring(svg.getvalue()).iterfind(".//{*}text")
    return {element.text for element in elements}


def make_named_gaussian(names):
    return lg.LRDMvNormal([0, 0], [[1], [2]], 1)._with_names(names)


NAMED_PLOTS = {
    "contours": plot.contours,
    "surface": plot.surface,
    "ellipses": plot.ellipses,
    "components": lambda gaussian: plot.components(lg.Mixture([1], [gaussian])),
    "joint": lambda gaussian: plot.joint(gaussian, given=1)[0],
    "loadings": plot.loadings,
    "bands": plot.bands,
}
MATH_NAMES = ("price ($) to cost ($)", "$x_{$")


@pytest.mark.parametrize("plot_name", NAMED_PLOTS)
@pytest.mark.parametrize("names", [MATH_NAMES, (10107, pd.Timestamp("2020-01-02"))], ids=str)
def test_names_render_verbatim(plot_name, names):
    texts = render_texts(NAMED_PLOTS[plot_name](make_named_gaussian(names)).figure)
    assert set(map(str, names)) <= texts
    assert (f"given {names[0]} = 1" in texts) == (plot_name == "joint")


@pytest.mark.parametrize("parse_math", [True, False])
@pytest.mark.parametrize("name", [*MATH_NAMES, r"a\$b\\$", 0, datetime.date(2020, 1, 2)], ids=str)
def test_target_name_renders_verbatim(name, parse_math):
    prediction = make_named_gaussian(("feature", name)).condition([0], [[0], [1]])
    with plt.rc_context({"text.parse_math": parse_math}):
        ax = plot.bands(prediction, [10, 20])
        ax.set(xticks=[], yticks=[])
        assert render_texts(ax.figure) == {str(name)}


def test_label_set_by_user_still_uses_mathtext():
    ax = plot.ellipses(make_named_gaussian(MATH_NAMES))
    ax.set_xlabel("$x_{$")
    with pytest.raises(ValueError, match="Parse"):
        render_texts(ax.figure)
