"""The embedding path that images and text share: its cache, its pinned models, and long texts."""

import pickle
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.images import make_png, save_backbone, write_images
from tmlc_dist import load_views
from tmlc_dist.data import open_source
from tmlc_dist.data.embedding import streaming
from tmlc_dist.data.encoders import pretrained
from tmlc_dist.data.encoders.embedding import EmbeddingEncoder
from tmlc_dist.data.encoders.image import ImageEncoder
from tmlc_dist.data.joining.derived_sources import read_all_rows
from tmlc_dist.errors import DataError, ModelError, StorageError


def test_only_new_content_is_embedded(encoder, batch_sizes, monkeypatch):
    monkeypatch.setattr(streaming, "SHARD_BATCHES", 1)
    paths = write_images("first", {"blue": 30, "red": 10})
    first = load_views("first").views["image"]
    assert batch_sizes == [1, 16, 16, 8]  # the first finds the dimension
    batch_sizes.clear()
    shutil.copytree("first", "second")
    Path("second/blue").rename("second/violet")
    assert_array_equal(load_views("second").views["image"], np.roll(first, 10, axis=0))
    assert batch_sizes == []
    for path in paths[:2]:
        path.write_bytes(make_png("green"))
    changed = load_views("first").views["image"]
    assert batch_sizes == [1]
    assert_array_equal(changed[2:], first[2:])
    assert_allclose(changed[:2], encoder.transform([make_png("green")] * 2), atol=1e-5)


def test_finished_batches_survive_an_error(batch_sizes):
    paths = write_images("set", {"blue": 16, "red": 2})
    paths[-1].write_bytes(b"damaged")
    with pytest.raises(DataError):
        load_views("set")
    batch_sizes.clear()
    paths[-1].unlink()
    assert len(load_views("set").labels) == 17 and batch_sizes == [1]


def test_a_worker_reads_only_the_cache_and_recomputes_a_deleted_one(embedding_cache):
    write_images("set", {"blue": 4, "red": 4})
    source = open_source("set")
    (expected,), worker_source = read_all_rows(source), pickle.loads(pickle.dumps(source))
    Path("set").rename("moved")
    assert_array_equal(next(worker_source.iter_batches(3, 6)).views[0], expected[3:6])
    Path("moved").rename("set")
    shutil.rmtree(embedding_cache)
    assert_allclose(next(worker_source.iter_batches(3, 6)).views[0], expected[3:6], atol=1e-5)


@pytest.mark.parametrize("damage", [lambda content: content[:-1], lambda content: content[:-4] + b"1234"])
def test_a_damaged_cache_is_reported(damage, embedding_cache):
    write_images("set", {"blue": 2, "red": 2})
    load_views("set")
    (shard,) = embedding_cache.glob("*/*.bin")
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(StorageError, match=f"{shard.name} are damaged. Delete"):
        load_views("set")


def test_a_model_directory_is_pinned_by_its_hash(monkeypatch):
    def embed_in_new_process():
        pretrained._load_backbone.cache_clear()
        return encoder.transform([make_png("red")])

    write_images("set", {"blue": 2, "red": 2})
    encoder = ImageEncoder("image", save_backbone("model"), 0).pin_model()
    expected, original = embed_in_new_process(), load_views("set", image_models="model")
    monkeypatch.chdir("set")
    assert_array_equal(embed_in_new_process(), expected)
    shutil.copytree("../model", "../original")
    save_backbone("../model", seed=1)
    assert not np.allclose(load_views(".", image_models="../model").views["image"], original.views["image"])
    with pytest.raises(ModelError, match="has changed since training"):
        embed_in_new_process()
    Path("../original").rename("model")
    assert_array_equal(embed_in_new_process(), expected)


def test_a_hub_model_is_pinned_by_its_commit(backbone_directory, monkeypatch):
    requests, create_backbone = [], ImageEncoder._create_backbone

    def create_local_backbone(self, name, revision, device):
        requests.append((name, revision))
        return create_backbone(self, backbone_directory, None, device)

    monkeypatch.setattr("huggingface_hub.resolve_revision", lambda repository: SimpleNamespace(resolved="0a1b"))
    monkeypatch.setattr(ImageEncoder, "_create_backbone", create_local_backbone)
    assert ImageEncoder("image", "owner/name", 0).pin_model().to_json()["revision"] == "0a1b"
    assert requests == [("owner/name", "0a1b")]


def test_a_long_text_is_chunked_but_a_format_2_model_still_truncates_it():
    from sentence_transformers import SentenceTransformer

    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "late", "refund"])}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=12).save_pretrained("bert")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=7, **sizes)).save_pretrained("bert")
    texts = ["late " * 10, "late " * 9 + "refund " * 9, "late " * 9, "refund " * 9]
    plain = SentenceTransformer("bert", device="cpu").encode(texts)
    stored = EmbeddingEncoder("note", "bert", 8)
    assert_allclose(stored.transform(texts), plain, atol=1e-5)
    chunked, mean = replace(stored, is_chunked=True).pin_model().transform(texts), plain[2:].mean(0)
    assert_allclose(chunked[0], plain[0], atol=1e-5)
    assert_allclose(chunked[1], mean / np.linalg.norm(mean) * np.linalg.norm(plain[2:], axis=1).mean(), atol=1e-5)
