"""Labeled input in any order gives the same result as arrays ordered by the feature names."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import lrdgauss as lg
from tests.fitting.synthetic_data import (
    assert_same_distribution,
    make_initial_mixture,
    make_mixture_data,
    parametrize_estimators,
)
from tests.support.reference_distributions import (
    ReferenceGaussian,
    ReferenceMixture,
    evaluate_with_missing,
)
from tests.support.structures import Case, except_jax

NAMES = tuple("abcdefghijkl")
KINDS = ["cov", "precision", "cholesky", "low_rank", "factor_model", "posterior", "mixture"]
parametrize_seeds = pytest.mark.parametrize("seed", range(2))


def shuffle_labels(rng, values, columns=NAMES, index=None):
    """Return `values` as a Series or DataFrame whose labeled axes are randomly permuted."""
    if np.ndim(values) == 1:
        return pd.Series(values, columns).iloc[rng.permutation(len(columns))]
    frame = pd.DataFrame(values, index, columns).iloc[:, rng.permutation(len(columns))]
    return frame if index is None else frame.iloc[rng.permutation(len(index))]


TABLE_CONVERTERS = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "polars": lambda frame: pl.DataFrame(frame.to_dict("list")),
    "mapping": lambda frame: frame.to_dict("list"),
    "records": lambda frame: [
        dict(row.sample(frac=1, random_state=k)) for k, row in frame.iterrows()
    ],
    "named tuples": lambda frame: list(frame.itertuples(index=False)),
    "series": lambda frame: [row.sample(frac=1, random_state=k) for k, row in frame.iterrows()],
}


def build_named_distribution(case, kind):
    """Return a distribution built from shuffled parameters on `case.backend`, and its reference."""
    rng = case.rng
    dim = len(NAMES)
    mean = case.draw_normal(dim)
    factor = case.draw_normal(dim, 1)
    diag = 1 + rng.random(dim)
    labeled_mean = pd.Series(mean, NAMES)
    reference = ReferenceGaussian(mean, factor @ factor.T + np.diag(diag))
    if kind == "cov":
        distribution = lg.MvNormal(labeled_mean, shuffle_labels(rng, reference.cov, index=NAMES))
    elif kind == "precision":
        distribution = lg.MvNormal.from_precision(
            labeled_mean, shuffle_labels(rng, np.linalg.inv(reference.cov), index=NAMES)
        )
    elif kind == "cholesky":
        order = list(rng.permutation(NAMES))
        cov = pd.DataFrame(reference.cov, NAMES, NAMES).loc[order, order]
        distribution = lg.MvNormal.from_cholesky(
            labeled_mean, pd.DataFrame(np.linalg.cholesky(cov), order, order)
        )
    elif kind == "factor_model":
        loadings = case.draw_normal(dim, 3)
        factor_cov = np.diag([1.0, 2, 3]) + 0.5
        factor_names = list("xyz")
        reference = ReferenceGaussian(mean, loadings @ factor_cov @ loadings.T + np.diag(diag))
        parameters = (
            shuffle_labels(rng, loadings, factor_names, NAMES),
            shuffle_labels(rng, factor_cov, factor_names, factor_names),
        )
        distribution = lg.LRDMvNormal.from_factor_model(
            labeled_mean, *parameters, shuffle_labels(rng, diag)
        )
    else:
        distribution = lg.LRDMvNormal(
            labeled_mean, shuffle_labels(rng, factor, ["x"], NAMES), shuffle_labels(rng, diag)
        )
    if kind == "posterior":
        A = case.draw_normal(2, dim)
        noise = ReferenceGaussian(np.array([1.0, 2]), np.diag([1.0, 3]))
        named_noise = lg.MvNormal(pd.Series(noise.mean, ["p", "q"]), noise.cov)
        model = lg.LinearGaussian(shuffle_labels(rng, A, index=["p", "q"]), named_noise)
        distribution = model.posterior(distribution, {"q": 5, "p": 4})
        reference = reference.joint(A, noise).condition(
            [dim, dim + 1], np.array([4, 5]), np.arange(dim)
        )
    elif kind == "mixture":
        other = lg.LRDMvNormal(-labeled_mean, factor, 2).marginal(rng.permutation(dim))
        distribution = lg.Mixture([1, 2], [distribution, other])
        covs = np.stack([reference.cov, factor @ factor.T + 2 * np.eye(dim)])
        reference = ReferenceMixture(
            np.log([1, 2]), ReferenceGaussian(np.stack([mean, -mean]), covs)
        )
    assert distribution.names == NAMES
    return distribution.to(case.backend.xp, device=case.backend.device), reference


@except_jax
@parametrize_seeds
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", TABLE_CONVERTERS)
def test_operations_align_columns_by_name(backend, kind, form, seed):
    case = Case(backend, seed=seed)
    distribution, reference = build_named_distribution(case, kind)
    x = case.draw_normal(3, len(NAMES))

    def make_table(values, columns=NAMES):
        return TABLE_CONVERTERS[form](shuffle_labels(case.rng, values, columns))

    missing_results = evaluate_with_missing(reference, x, x < 1)
    case.assert_close(distribution.logpdf(make_table(x)), reference.logpdf(x))
    case.assert_close(
        distribution.pdf(make_table(x), make_table(x < 1)), np.exp(missing_results[0])
    )
    for actual, expected in zip(
        distribution.impute(make_table(np.where(x < 1, x, np.nan))),
        missing_results[1:],
        strict=True,
    ):
        case.assert_close(actual, expected)
    case.assert_same_distribution(
        distribution.affine(make_table(x)), reference.affine(x, np.zeros(3))
    )
    expected = reference.condition([4, 0, 2], x[:, :3], [3, 1])
    values = make_table(x[:, :3], list("eac"))
    case.assert_same_distribution(
        distribution.condition(["c", 0, "e"], values, keep=["d", "b"]), expected
    )
    if not isinstance(values, list):
        case.assert_same_distribution(distribution.condition(values, keep=["d", "b"]), expected)
    if isinstance(distribution, lg.Mixture):
        case.assert_close(
            distribution.responsibilities(make_table(x)), reference.responsibilities(x)
        )
        return
    case.assert_close(distribution.solve(make_table(x)), reference.solve(x))
    case.assert_close(
        distribution.squared_mahalanobis(make_table(x)), reference.squared_distance(x)
    )
    other, other_reference = build_named_distribution(case, "low_rank")
    case.assert_close(
        lg.kl_divergence(other.marginal(NAMES[::-1]), distribution),
        other_reference.kl_divergence(reference),
    )
    if kind == "low_rank":
        case.assert_close(
            distribution.latent(make_table(x)).mean,
            reference.solve(x - reference.mean) @ backend.numpy(distribution.factor),
        )


def test_affine_aligns_permuted_portfolio_weights():
    cov = pd.DataFrame(np.diag([0.01, 0.09]), ["KO", "XOM"], ["KO", "XOM"])
    model = lg.MvNormal([0, 0], cov)
    assert model.affine(pd.Series({"XOM": 0.1, "KO": 0.9})).variance == pytest.approx(0.009)
    assert model.condition({"XOM": -0.1}).names == ("KO",)


@pytest.mark.parametrize("form", [pl.DataFrame, pd.DataFrame, dict])
def test_square_matrix_columns_also_label_its_rows(form):
    gaussian = lg.MvNormal({"a": 1, "b": 2}, form({"b": [4, 1], "a": [1, 3]}))
    np.testing.assert_allclose(gaussian.cov(), [[3, 1], [1, 4]])


@pytest.mark.parametrize("kind", ["cov", "low_rank", "posterior", "mixture"])
def test_names_propagate_through_operations_and_copies(backend, kind, tmp_path):
    distribution = build_named_distribution(Case(backend), kind)[0]
    lg.save(distribution, tmp_path / "model")
    copies = [
        distribution.to("numpy", dtype="float32"),
        lg.load(tmp_path / "model"),
        copy.deepcopy(distribution),
    ]
    copies += [pickle.loads(pickle.dumps(distribution)), *getattr(distribution, "components", ())]
    assert {duplicate.names for duplicate in copies} == {NAMES}
    assert distribution.marginal([2, "a"]).names == ("c", "a")
    assert distribution.condition({"b": 0, 3: 1}).names == tuple("acefghijkl")
    assert distribution.affine(pd.DataFrame(np.eye(2, 12), ["p", "q"], NAMES)).names == ("p", "q")
    assert distribution.affine([1] * 12).names is None
    assert "names=['a', 'b', 'c', 'd', 'e' and 7 more]" in repr(distribution)


@pytest.mark.only("jax")
def test_names_propagate_through_jax_transforms(backend):
    import jax

    distribution = lg.Mixture([1], [lg.MvNormal({"a": 0, "b": 0}, [[2, 1], [1, 2]])]).to("jax")
    conditional = jax.jit(
        jax.vmap(lambda distribution, v: distribution.condition({"b": v}), (None, 0))
    )(distribution, backend.array([2, 4]))
    assert (conditional.names, jax.tree.map(lambda leaf: leaf, distribution).names) == (
        ("a",),
        ("a", "b"),
    )
    np.testing.assert_allclose(conditional.mean, [[1], [2]])
    get_mean_of_a = jax.jit(lambda distribution: distribution.marginal("a").mean)
    models = (
        lg.MvNormal(dict(zip(names, (1, 2), strict=True)), np.eye(2)) for names in ("ab", "ba")
    )
    assert [get_mean_of_a(model).item() for model in models] == [1, 2]


def test_mapping_values_broadcast(backend):
    distribution = lg.MvNormal({"a": backend.array(0), "b": 0, "c": 0}, (np.eye(3) + 1).tolist())
    Case(backend).assert_close(
        distribution.condition({"c": backend.array([0, 3]), "a": 3}).mean, [[1], [2]]
    )


def test_marginal_accepts_names_in_any_container():
    distribution = lg.MvNormal(pd.Series(range(4), list("abcd")), np.eye(4))
    mask = pd.Series([True, False, True, False], list("dcba"))
    forms = [
        ["b", "d"],
        ("b", -1),
        pd.Index(["b", "d"]),
        np.array(["b", "d"]),
        pl.Series(["b", "d"]),
    ]
    forms += [
        {"b": 0, "d": 0}.keys(),
        mask,
        mask.astype("boolean").where(mask),
        pd.Series(["b", "d"]),
    ]
    for keep in forms:
        assert distribution.marginal(keep).names == ("b", "d")
    assert distribution.marginal("c").names == ("c",)


def test_unnamed_distribution_aligns_arguments_with_each_other():
    distribution = lg.MvNormal([0, 5], np.eye(2))
    x = pd.Series({"b": 0, "a": 5})
    assert distribution.logpdf(x) == distribution.logpdf([0, 5])
    assert distribution.logpdf(x, pd.Series({"a": False, "b": True})) == distribution.logpdf(
        [0, 5], [True, False]
    )
    transformed = distribution.affine(
        pd.DataFrame(np.eye(2), ["p", "q"]), pd.Series({"q": 1, "p": 2})
    )
    np.testing.assert_array_equal(transformed.mean, [2, 6])
    assert lg.MvNormal(pd.Series([0, 5], [7, 3]), np.eye(2)).names == (7, 3)


def test_linear_gaussian_propagates_names():
    prior = lg.MvNormal({"a": 1, "b": 2}, np.eye(2))
    A = pd.DataFrame({"b": [0, 1], "a": [1, 0]}, ["p", "q"])
    model = pickle.loads(pickle.dumps(lg.LinearGaussian(A, lg.MvNormal([0, 0], np.eye(2)))))
    for distribution in (prior, lg.Mixture([1], [prior])):
        assert (model.predict(distribution).names, model.joint(distribution).names) == (
            ("p", "q"),
            tuple("abpq"),
        )
        np.testing.assert_allclose(model.joint(distribution).mean, [1, 2, 1, 2])
        np.testing.assert_allclose(model.posterior(distribution, {"q": 4, "p": 1}).mean, [1, 3])
    assert model.posterior(lg.MvNormal([0, 0], np.eye(2)), [0, 0]).names == ("b", "a")
    transition = lg.LinearGaussian(A.set_axis(["a", "b"]), prior)
    assert (transition.predict(prior).names, transition.joint(prior).names) == (("a", "b"), None)


NAN = float("nan")
GAUSSIAN = lg.LRDMvNormal({"a": 0, "b": 0}, [[1], [1]], 1)
MISMATCHED = lg.MvNormal({"a": 0, "z": 0}, np.eye(2))
ERRORS = [
    (
        "x must have the names 'a', 'b' in any order, but lacks 'b'",
        lambda: GAUSSIAN.logpdf({"a": 0}),
    ),
    ("has the unknown 'z'", lambda: GAUSSIAN.logpdf(pd.Series({"a": 0, "b": 0, "z": 0}))),
    ("lacks 'b' and has the unknown 'z'", lambda: GAUSSIAN.affine(pd.Series({"a": 0, "z": 1}))),
    ("values must have the names 'a'", lambda: GAUSSIAN.condition(["a"], {"b": 0})),
    ("diag must have the names", lambda: lg.LRDMvNormal({"a": 0}, [[1]], {"z": 1})),
    (r"components\[1\] must have the names", lambda: lg.Mixture([1, 1], [GAUSSIAN, MISMATCHED])),
    ("p must have the names", lambda: lg.kl_divergence(GAUSSIAN, MISMATCHED)),
    (
        "A must have the names",
        lambda: lg.LinearGaussian([{"a": 1, "b": 0}], GAUSSIAN.marginal(0)).predict(MISMATCHED),
    ),
    ("keep has the unknown name.* 'z'", lambda: GAUSSIAN.marginal(["a", "z"])),
    ("but the distribution has none", lambda: lg.MvNormal([0], [[1]]).marginal("a")),
    ("as a mapping needs", lambda: lg.MvNormal([0], [[1]]).logpdf({"a": 0})),
    ("as a mapping needs", lambda: GAUSSIAN.logpdf({1: 0, 0: 1})),
    ("values must be passed", lambda: GAUSSIAN.condition(["a"])),
    ("pass keep by keyword", lambda: GAUSSIAN.condition({"a": 0}, ["b"])),
    ("integer ends", lambda: GAUSSIAN.marginal(slice("a", "b"))),
    ("'a' repeated", lambda: lg.MvNormal(pd.Series([0, 0], ["a", "a"]), np.eye(2))),
    ("'a' repeated", lambda: GAUSSIAN.logpdf(pd.Series([0, 0], ["a", "a"]))),
    ("must not mix string labels", lambda: GAUSSIAN.logpdf(pd.Series([0, 0], [1, "a"]))),
    ("coordinate 'a' repeated", lambda: GAUSSIAN.marginal(["a", 0])),
    ("overlap at coordinate 'b'", lambda: GAUSSIAN.condition({"b": 0}, keep=[1])),
    ("values must be finite, .* at 'b'", lambda: GAUSSIAN.condition({"b": NAN})),
    ("factor must be finite, .* at 'b'", lambda: lg.LRDMvNormal({"a": 0, "b": 0}, [[1], [NAN]], 1)),
    ("negative, got -1 at 'b'", lambda: lg.LRDMvNormal([0, 0], [[1], [1]], {"a": 1, "b": -1})),
    ("zero row of factor at 'a'", lambda: lg.LRDMvNormal([0, 0], [[0], [1]], {"a": 0, "b": 1})),
    ("infinity at 'a'", lambda: GAUSSIAN.impute([np.inf, 0])),
    (r"column\(s\) \['b'\]", lambda: lg.EM().fit(pd.DataFrame({"a": [1], "b": [NAN]}))),
    ("overflow at 'b'", lambda: lg.EM().fit(pd.DataFrame({"a": [1], "b": [np.inf]}))),
    (
        "init must have the names",
        lambda: lg.EM(init=lg.Mixture([1], [GAUSSIAN])).fit({"a": [1], "z": [1]}),
    ),
]


@pytest.mark.parametrize(("message", "call"), ERRORS, ids=[message for message, _ in ERRORS])
def test_error_messages_include_feature_names(message, call):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()


@parametrize_estimators
@pytest.mark.parametrize("form", TABLE_CONVERTERS)
def test_estimators_store_names_and_align_later_input(make_estimator, form):
    x = make_mixture_data(missing_fraction=0.1)[0]
    names = list("abcdef")
    rng = np.random.default_rng(0)
    training_table = pd.DataFrame(x, columns=names)
    training_table = (
        training_table.to_dict("records")
        if form in ("records", "series")
        else TABLE_CONVERTERS[form](training_table)
    )
    fitted = make_estimator(2).fit(training_table)
    unlabeled_fit = make_estimator(2).fit(x)
    assert fitted.mixture_.names == tuple(names)
    table = TABLE_CONVERTERS[form](shuffle_labels(rng, x, names))
    for method in ("score", "score_samples", "predict", "predict_proba", "bic"):
        np.testing.assert_allclose(
            getattr(fitted, method)(table), getattr(unlabeled_fit, method)(x), atol=1e-8
        )
    if hasattr(fitted, "partial_fit"):
        assert_same_distribution(fitted.partial_fit(table), unlabeled_fit.partial_fit(x), 1e-8)
    assert_same_distribution(
        fitted.set_params(warm_start=True).fit(table),
        unlabeled_fit.set_params(warm_start=True).fit(x),
        1e-6,
    )
    assert fitted.mixture_.names == tuple(names)
    with pytest.raises(ValueError, match="lacks 'f'"):
        fitted.score(TABLE_CONVERTERS[form](shuffle_labels(rng, x[:, :5], names[:5])))


@parametrize_estimators
def test_named_init_is_aligned_with_data(make_estimator):
    x = make_mixture_data()[0]
    names = list("abcdef")
    init = lg.Mixture(
        [1, 1],
        [
            lg.LRDMvNormal(pd.Series(component.mean, names), component.factor, component.diag)
            for component in make_initial_mixture(x).components
        ],
    )
    fitted = make_estimator(2, init=init.marginal(names[::-1])).fit(pd.DataFrame(x, columns=names))
    assert_same_distribution(fitted, make_estimator(2, init=make_initial_mixture(x)).fit(x), 1e-8)
    assert make_estimator(2, init=init).fit(x).mixture_.names == tuple(names)
