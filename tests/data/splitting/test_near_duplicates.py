"""Tight clusters become groups, and independent rows do not."""

import numpy as np
import pytest
from scipy import sparse

from tmlc_dist.config import resolve_config
from tmlc_dist.data import from_arrays
from tmlc_dist.data.splitting import near_duplicates
from tmlc_dist.data.splitting.splits import make_task


def split_rows(features, labels):
    return make_task(from_arrays([features], labels), resolve_config({}))


def make_replicates(sample_count, replicate_count, width, noise):
    rng = np.random.default_rng(0)
    samples = rng.permutation(np.arange(sample_count).repeat(replicate_count))
    features = rng.normal(size=(sample_count, width))[samples] + noise * rng.normal(size=(len(samples), width))
    return features, rng.integers(2, size=sample_count)[samples], samples


def assert_same_partition(groups, expected):
    assert len(set(zip(groups, expected, strict=True))) == len(set(groups)) == len(set(expected))


@pytest.mark.parametrize("shape", [(150, 2, 12, 1e-3), (100, 4, 40, 0.2), (30, 40, 20, 0.1), (100, 3, 500, 0.1)])
def test_replicates_stay_on_one_side_of_the_split(shape):
    features, labels, samples = make_replicates(*shape)
    features[:, 0] = 1e4 * features[:, 0] + 1e5  # the unit of a feature is irrelevant
    task = split_rows(features, labels)
    assert_same_partition(task.groups, samples)
    assert task.test.any() and not set(samples[task.test]) & set(samples[task.train])


def test_approximate_search_finds_the_clusters(monkeypatch):
    monkeypatch.setattr(near_duplicates, "MAX_EXACT_ROWS", 100)
    features, labels, samples = make_replicates(500, 3, 12, 0.01)
    assert_same_partition(split_rows(features, labels).groups, samples)


def test_jittered_copies_are_found_in_a_rare_class():
    rng = np.random.default_rng(0)
    samples = np.r_[np.arange(3000), 3000 + np.arange(12).repeat(5)]
    features = rng.normal(size=(3012, 10))[samples] + 0.01 * rng.normal(size=(len(samples), 10))
    assert_same_partition(split_rows(features, samples >= 3000).groups, samples)


def test_edited_copies_of_long_documents_are_grouped():
    rng, documents = np.random.default_rng(0), np.arange(100).repeat(3)
    counts = (rng.random((100, 5000)) < 0.03)[documents] | (rng.random((300, 5000)) < 0.0006)
    assert_same_partition(split_rows(sparse.csr_array(counts.astype(float)), documents % 2).groups, documents)


def make_independent_rows(kind):
    rng = np.random.default_rng(0)
    labels = np.arange(600) % (150 if kind == "small distant classes" else 3)
    noise = rng.normal(size=(600, 10))
    distant_classes = 100 * rng.normal(size=(150, 10))[labels] + noise
    features = {
        "distant classes": distant_classes,
        "small distant classes": distant_classes,
        "distant modes": 100 * rng.normal(size=(12, 10))[np.arange(600) % 12] + noise,
        "class scales": noise * 100.0 ** labels[:, None].clip(max=2),
        "low rank": noise[:, :2] @ rng.normal(size=(2, 30)),
        "heavy tails": np.sinh(3 * noise),
        "sentinels": np.where(rng.random(noise.shape) < 0.1, -9999, noise),
        "discrete": rng.integers(3, size=(600, 30)),
        "categories and an amount": np.c_[np.eye(100)[rng.integers(100, size=600)], noise[:, 0]],
        "site features": np.c_[noise[rng.integers(100, size=600)], rng.integers(5, size=(600, 12))],
    }
    return features[kind], labels


@pytest.mark.parametrize(
    "kind",
    [
        *("distant classes", "small distant classes", "distant modes", "class scales", "low rank", "heavy tails"),
        *("sentinels", "discrete", "categories and an amount", "site features"),
    ],
)
def test_independent_rows_are_not_grouped(kind):
    assert split_rows(*make_independent_rows(kind)).groups.tolist() == list(range(600))
