"""Each example runs as a script, and the values that it prints support its description."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Return a function that runs an example and returns the number after each colon it prints."""

    def run_example(name):
        runpy.run_path(str(DOCS / "examples" / f"{name}.py"), run_name="__main__")
        expected_image_names = [path.name for path in DOCS.glob(f"images/{name}.png")]
        assert [path.name for path in tmp_path.iterdir()] == expected_image_names
        return [float(text) for text in re.findall(r"\w: (-?[\d.]+)", capsys.readouterr().out)]

    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield run_example
    plt.close("all")


def test_every_example_is_tested_and_shown():
    example_names = {path.stem for path in DOCS.glob("examples/*.py")}
    assert {f"test_{name}" for name in example_names} <= globals().keys()
    page = (DOCS / "examples.md").read_text(encoding="utf-8")
    assert set(re.findall(r'--8<-- "examples/(\w+)\.py"', page)) == example_names


def test_quickstart(run_example, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    score, error, baseline_error = run_example("quickstart")
    assert -115 < score < -85
    assert error < 0.8 * baseline_error


def test_lecture(run_example):
    assert run_example("lecture") == pytest.approx([1.2 / 3 * 2, 1 - 1.2**2 / 3])


@pytest.mark.slow
def test_selection(run_example):
    n_components, rank, shrinkage = run_example("selection")
    assert 5 < n_components < 25
    assert 3 < rank < 20
    assert shrinkage > 0


def test_inpainting(run_example):
    error, coverage = run_example("inpainting")
    assert error < 3.5
    assert 0.85 < coverage < 0.99


def test_risk(run_example):
    (
        equal_weight_volatility,
        min_volatility,
        same_sector_return,
        other_sector_return,
        portfolio_return,
        portfolio_std,
    ) = run_example("risk")
    assert 0 < min_volatility < equal_weight_volatility
    assert -8 < same_sector_return < portfolio_return < other_sector_return < 0
    assert 0 < portfolio_std < equal_weight_volatility


@pytest.mark.slow
def test_value_at_risk(run_example):
    student_breach_rate, gaussian_breach_rate, historical_breach_rate = run_example("value_at_risk")
    assert 1 < student_breach_rate < gaussian_breach_rate < 5
    assert 1 < historical_breach_rate < 5


def test_questionnaire(run_example):
    reliability, mean, error = run_example("questionnaire")
    assert 0.6 < reliability < 0.9
    assert (mean, error) == pytest.approx((3.19, 1.57 / 2800**0.5), abs=0.01)


def test_novelty(run_example):
    accuracy, accuracy_with_missing, roc_auc = run_example("novelty")
    assert accuracy > 0.98
    assert accuracy_with_missing > 0.95
    assert roc_auc > 0.9


def test_trend(run_example):
    n_missing, coverage = run_example("trend")
    assert n_missing > 40
    assert 0.9 < coverage < 0.99


def test_handwriting(run_example):
    r2_score, coverage = run_example("handwriting")
    assert r2_score > 0.85
    assert coverage > 0.9


def test_outliers(run_example):
    diagonal_roc_auc, low_rank_roc_auc = run_example("outliers")
    assert diagonal_roc_auc < 0.7
    assert low_rank_roc_auc > 0.95


def test_imputation(run_example):
    model_error, interpolation_error, coverage = run_example("imputation")
    assert model_error == pytest.approx(interpolation_error, rel=0.25)
    assert 0.7 < coverage < 0.95


def test_bayes(run_example):
    degree, measurement_error, filter_error = run_example("bayes")
    assert degree == 3
    assert filter_error < 0.7 * measurement_error


def test_curve(run_example):
    (error,) = run_example("curve")
    assert error < 0.15


@pytest.mark.only("torch")
def test_gradients(run_example):
    trained_score, true_score, divergence = run_example("gradients")
    assert true_score - trained_score < 0.5
    assert divergence < 0.5
