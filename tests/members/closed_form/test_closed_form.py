"""The closed-form initializer against explicit refits, and the privacy of its landmarks."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy.spatial.distance import cdist
from torch.nn.functional import one_hot

from tests.support import make_views
from tmlc_dist import TMLCClassifier
from tmlc_dist.features.moments import Moments
from tmlc_dist.members.closed_form.cases import select_held_out_cases
from tmlc_dist.members.closed_form.centroids import assign_clusters, build_membership
from tmlc_dist.members.closed_form.components import DenseView, LabeledSample
from tmlc_dist.members.closed_form.relevance import compute_feature_weights
from tmlc_dist.members.closed_form.ridge import CLASS_SIZE_POWER, fit_ridge
from tmlc_dist.members.closed_form.spectrum import Spectrum
from tmlc_dist.training.split_masks import sample_class_balanced

LABELS = np.array([0] * 6 + [1] * 3 + [2] * 2 + [3, 4])
GROUPS = {"singletons": np.arange(13), "across classes": np.array([0, 0, 0, 1, 2, 3, 3, 4, 5, 5, 6, 7, 2])}


@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
@given(st.integers(0, 1000))
def test_held_out_scores_equal_refits_without_those_rows(groups, seed):
    x, labels = torch.tensor(np.random.default_rng(seed).normal(size=(13, 20)) / 4).float(), torch.tensor(LABELS)
    x -= x.mean(0)
    cases, halves = select_held_out_cases(LABELS, groups, 1, LABELS < 0), (slice(8), slice(8, None))

    def refit_without(removed, is_scored):
        is_retained = ~torch.isin(torch.arange(13), removed)
        assert not set(groups[is_retained]) & set(groups[removed.tolist()])
        z, class_sizes = x - x[is_retained].mean(0), labels[is_retained].bincount(minlength=5)
        means = z[is_retained].T @ (one_hot(labels[is_retained], 5) / class_sizes.clamp(min=1))
        weights = torch.linalg.solve(z[is_retained].T @ z[is_retained] + 0.15 * torch.eye(20), means)
        weights *= class_sizes**CLASS_SIZE_POWER / (means * weights).sum(0).sqrt().clamp(min=1e-9)
        return torch.stack([z[removed[is_scored], half] @ weights[half] for half in halves])

    _, held_out_scores = fit_ridge(
        Spectrum.from_gram(x @ x.T), 0.15, [x[:, half] @ x[:, half].T for half in halves], labels, cases
    )
    expected = [refit_without(*arguments) for removal in cases.removals for arguments in zip(*removal, strict=True)]
    torch.testing.assert_close(held_out_scores, torch.cat(expected, 1), atol=2e-3, rtol=2e-3)
    assert (cases.retained_rows >= 0).any() and cases.weights.sum() == pytest.approx(1)


def test_features_follow_the_kernel_and_folding_keeps_the_logits():
    views, labels = make_views([60, 30, 11], widths=(4,))
    x = views["a"]
    view = DenseView(x, Moments.from_matrix(x), LabeledSample(labels, np.arange(len(x)), 3), weigh=False)
    transform, spectra, _ = view.fit_components(1000, 0.7)
    features = transform.transform_rows(x).values.numpy()
    scaled, centring = (
        (x - transform.cleaner.arrays.shift) * transform.landmarks.arrays.scale,
        np.eye(len(x)) - 1 / len(x),
    )
    gram = centring @ np.exp(-0.7 * cdist(scaled, scaled, "sqeuclidean")) @ centring
    components = features[:, len(spectra[0].values) :] / spectra[1].compute_gain().numpy()
    assert np.abs(components @ components.T - gram / gram.diagonal().mean()).mean() < 0.01

    head = np.random.default_rng(0).normal(size=(3, transform.width)).astype(np.float32)
    folded, folded_head = transform.fold_head(torch.from_numpy(head))
    assert folded.width == 6
    np.testing.assert_allclose(folded.transform_rows(x).values @ folded_head.T, features @ head.T, atol=2e-3)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(0, 100), st.sampled_from([1, 2, 8, 30, 10**9]))
def test_a_cluster_weights_three_groups_equally_or_all_of_its_class(class_sizes, seed, group_count):
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(class_sizes)), class_sizes)
    x, groups = rng.integers(3, size=(len(labels), 2)), rng.integers(group_count, size=len(labels))  # `x` has ties
    cluster_ids = assign_clusters(cdist(x, x, "sqeuclidean").astype(np.float32), labels, groups)
    blocks = {}
    for weights in build_membership(cluster_ids, groups).toarray():
        (label,), cluster_groups = set(labels[weights > 0]), set(groups[weights > 0])
        assert len(cluster_groups) >= min(3, len(set(groups[labels == label])))
        for group in cluster_groups:
            assert weights[groups == group].sum() == pytest.approx(1)
            assert blocks.setdefault((label, group), cluster_groups) == cluster_groups


@pytest.mark.parametrize("settings", [{}, {"hidden": (4,), "epochs": (1, 1)}])
def test_a_saved_model_holds_no_patient_mean(tmp_path, settings):
    rng, patients = np.random.default_rng(0), np.repeat(np.arange(60), 3)
    labels = np.repeat(np.arange(3), [40, 17, 3])[patients]
    x = rng.normal(size=(60, 300))[patients] + 0.3 * rng.normal(size=(3, 300))[labels] + rng.normal(0, 0.1, (180, 300))
    TMLCClassifier(**settings).fit([x], labels, groups=patients).save(tmp_path)
    tensors = load_file(tmp_path / "weights.safetensors").values()
    matrices = [m[:300] for t in tensors if t.ndim == 2 for m in (t, t.T) if len(m) in (300, 301, 302)]
    vectors = np.hstack(matrices).T
    patient_means = (x - x.mean(0)).reshape(60, 3, -1).mean(1)
    # The mean of three independent patients has a correlation of 0.58 with each.
    assert 0.5 < np.abs(1 - cdist(patient_means, vectors, "cosine")).max() < 0.75


@pytest.mark.parametrize("seed", range(5))
def test_feature_weights_find_one_informative_feature_and_none_in_noise(seed):
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(23), [100, 40, 5] + [1] * 20)
    x = np.hstack([rng.normal(size=(165, 200)), rng.random((165, 200)) < 0.005])  # rare flags are no signal either
    assert (compute_feature_weights(x - x.mean(0), labels, 165) == 1).all()
    x[:, 7] += 3 * (labels == 1)
    assert compute_feature_weights(x - x.mean(0), labels, 165)[7] ** 2 > 0.4


@given(st.lists(st.integers(1, 60), min_size=2, max_size=10))
def test_the_sample_is_bounded_and_class_balanced(class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    sample_sizes = np.bincount(labels[sample_class_balanced(labels, 50, np.random.default_rng(0))])
    assert sample_sizes.sum() == min(50, len(labels))
    assert all(
        sample_size == size or sample_size >= sample_sizes.max() - 1
        for sample_size, size in zip(sample_sizes, class_sizes, strict=True)
    )
