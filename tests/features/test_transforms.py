"""The transforms against their formulas, and their compiled form against their definition."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

from tests.support import make_views
from tests.support.fitting import apply_transforms
from tmlc_dist import TMLCClassifier
from tmlc_dist.data.matrices import as_dense, as_sparse
from tmlc_dist.features import KernelFeatures, SparseFeatures
from tmlc_dist.features.cleaning import Cleaner, fit_cleaner
from tmlc_dist.features.landmarks import Landmarks, build_distance_table
from tmlc_dist.features.moments import Moments
from tmlc_dist.features.sparse import IDF_POWER


@given(st.integers(0, 1000), st.integers(1, 40), st.integers(1, 9), st.booleans())
def test_kernel_features_and_discounts(seed, width, rows, root):
    rng = np.random.default_rng(seed)

    def draw_normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    fill, shift, scale, points = (
        draw_normal(width),
        draw_normal(width),
        np.abs(draw_normal(width)) / width,
        draw_normal(19, width) / width,
    )
    cosine, radial, centre, fence = (
        draw_normal(width, 3),
        draw_normal(19, 2),
        draw_normal(5),
        np.full(width, 2.5, np.float32),
    )
    scale[1::7] = 0
    cleaner = Cleaner(
        **{"fill": fill, "low": -4 * fence, "high": fence, "root": root, "shift": shift},
        **{"heavy": [0], "knee": fence[:1], "offset": fill[:1]},
        **{"codes": fill[:0], "clip_fraction": 0.0, "min_familiar": -fence, "max_familiar": fence},
    )
    landmarks = Landmarks(scale=scale, table=build_distance_table(points), radius=0.8, observed=0.9)
    transform = KernelFeatures(
        cleaner=cleaner, landmarks=landmarks, cosine=cosine, radial=radial, centre=centre, sharpness=0.7
    )
    x = np.asfortranarray(np.where(rng.random((rows, width)) < 0.2, np.nan, draw_normal(rows, width)))
    x[:, 0] = np.minimum(x[:, 0], 2)
    x.flags.writeable = False

    filled, observed = np.where(x <= 2.5, x, fill).astype(float), (x <= 2.5).mean(1)
    used = (np.sign(filled) * np.sqrt(np.abs(filled)) if root else filled) - shift
    used[:, 0] = 2.5 * np.arcsinh(used[:, 0] / 2.5) - fill[0]
    used *= scale > 0
    squared = cdist(used * scale, points, "sqeuclidean")
    kernels = used / np.linalg.norm(used, axis=1, keepdims=True) @ cosine, np.exp(-0.7 * squared) @ radial
    discount = np.minimum(observed / 0.9, 1) / (1 + (squared.min(1) / 0.8) ** 3)
    expected = np.column_stack([np.hstack(kernels) - centre, discount]) * ~np.isnan(x).all(1)[:, None]
    for features in (transform.transform_rows(x), transform(torch.tensor(x))):
        np.testing.assert_allclose(torch.column_stack([features.values, features.discount]), expected, atol=1e-4)


def make_counts(rng, rows, width=1200):
    return (rng.poisson(2, (rows, width)) * (rng.random((rows, width)) < 0.02)).astype(np.float32)


def test_sparse_features_are_tf_idf():
    x = sparse.csr_array(make_counts(np.random.default_rng(0), 500))
    transform = SparseFeatures.fit(Moments.from_matrix(x), 50, 3)
    expected = normalize(np.sqrt(x.toarray()) * TfidfTransformer().fit(x).idf_ ** IDF_POWER)
    actual = transform.transform_rows(x).sparse.to_csr(transform.input_count).toarray()
    np.testing.assert_allclose(actual[:, 1:], expected[:, transform.arrays.columns], atol=1e-5)


@given(st.integers(0, 1000))
def test_a_sparse_view_has_the_statistics_of_its_dense_form(seed):
    rng = np.random.default_rng(seed)
    x = rng.choice(np.array([0, 0, 0, -1, 2.5, np.nan], np.float32), (9, 5))
    x[:, 0], x[3] = 4, np.nan
    np.testing.assert_array_equal(as_dense(as_sparse(x)), x)
    np.testing.assert_equal(asdict(Moments.from_matrix(as_sparse(x))), asdict(Moments.from_matrix(x)))


@pytest.mark.parametrize(
    "settings", [{"recipe": "paper"}, {"hidden": (8,)}, {"config": {"joint": "always", "members": ()}}]
)
def test_the_differentiable_forward_pass_gives_the_evidence_of_the_kernels(settings, monkeypatch):
    monkeypatch.setattr("tmlc_dist.members.weighting.RELIABLE_CASE_COUNT", 0)  # keep a joint network of small gain
    rng, (views, _) = np.random.default_rng(0), make_views([400], widths=(2, 2, 3))
    labels = ((views["a"][:, 0] > views["a"][:, 0].mean()) ^ (views["b"][:, 0] > views["b"][:, 0].mean())).astype(int)
    views = [views["a"], views["b"] - views["b"].min(), np.sinh(3 * views["c"]), make_counts(rng, 400)]
    model = TMLCClassifier(epochs=(2, 1), **settings).fit(views, labels).model_
    assert ("joint_network" in model.members) == ("config" in settings)
    for v, view in enumerate(views):
        view[v], view[10 + v, 0], view[20 + v, 1], view[30 + v] = np.nan, np.nan, -9999, 30 * rng.random(view.shape[1])
    torch.testing.assert_close(
        model.combine_members(apply_transforms(model, map(torch.tensor, views))),
        model.compute_evidence(views),
        atol=2e-3,
        rtol=2e-3,
    )


def fit_and_clean(x, labels):
    x = np.asarray(x, np.float32)
    return fit_cleaner(x, labels, np.arange(len(x)), Moments.from_matrix(x)).clean_rows(x)


@pytest.mark.parametrize("code", [-9999, -999, 1e30])
@pytest.mark.parametrize("fraction", [0.003, 0.02, 0.1])
def test_a_code_for_missing_counts_as_missing(code, fraction):
    rng = np.random.default_rng(0)
    x, bad, labels = rng.gamma(2, size=(1000, 4)), rng.random((1000, 4)) < fraction, np.arange(1000) % 3
    np.testing.assert_array_equal(
        fit_and_clean(np.where(bad, code, x), labels)[0], fit_and_clean(np.where(bad, np.nan, x), labels)[0]
    )


def test_extreme_values_that_mean_something_are_kept():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [980, 20])
    second_mode = np.where(rng.random(1000) < 0.1, rng.uniform(500, 900, 1000), rng.normal(size=1000))
    code_of_a_class = np.where(labels, 9999, rng.normal(size=1000))
    assert (
        fit_and_clean(np.column_stack([second_mode, code_of_a_class, rng.random(1000) < 0.01]), labels)[1] == 1
    ).all()


@pytest.mark.parametrize(
    ("rows", "values", "kept"),
    [
        ([290, 291, 292], [300, 520, 810], True),
        ([290, 291, 292], [9999] * 3, True),
        ([0, 1, 290], [9999] * 3, False),
        ([0, 1, 290], [300, 520, 810], False),
    ],
    ids=["a marker", "a repeated marker", "a code", "errors"],
)
def test_a_few_extreme_values_are_kept_if_they_mark_a_rare_class(rows, values, kept):
    x = np.random.default_rng(0).normal(size=(300, 1))
    x[rows, 0] = values
    assert (fit_and_clean(x, np.repeat([0, 1], [290, 10]))[1] == 1).all() == kept


@pytest.mark.parametrize("stretch", [lambda z: np.sinh(4 * z), lambda z: np.exp(5 * z)])
def test_heavy_tails_are_undone(stretch):
    z = np.random.default_rng(0).normal(size=(1000, 1))
    assert np.corrcoef(fit_and_clean(stretch(z), np.arange(1000) % 2)[0][:, 0], z[:, 0])[0, 1] > 0.95
