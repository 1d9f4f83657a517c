"""From a raw file to predictions on a raw file."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tmlc_dist import TMLCClassifier, load_views
from tmlc_dist.cli import main
from tmlc_dist.data import ReadOptions, open_source, read_all_rows

N = 90
RNG = np.random.default_rng(0)
WORDS = np.array([["parcel", "courier"], ["refund", "invoice"], ["password", "login"]])
Y = np.arange(N) % 3
SHOP = pd.DataFrame(
    {
        "price": RNG.normal(size=N),
        "colour": RNG.choice(["red", "blue"], N),
        "message": [f"about my {RNG.choice(WORDS[k])} from day {i}" for i, k in enumerate(Y)],
        "topic": np.array(["late", "money", "access"])[Y],
        "split": np.where(np.arange(N) < 72, "train", "test"),
    }
)


def train_and_read_model(directory, frame):
    directory.mkdir()
    frame.to_csv(directory / "shop.csv", index=False)
    assert not main(
        ["train", "--data", f"{directory}/shop.csv", "--label", "topic", "--out", f"{directory}/run", "--local"]
    )
    return {path.name: path.read_bytes() for path in (directory / "run" / "model").iterdir()}


def test_a_raw_table_trains_and_predicts(tmp_path):
    model = train_and_read_model(tmp_path / "a", SHOP)
    assert not any(b"parcel" in content for content in model.values())
    assert (
        train_and_read_model(tmp_path / "b", SHOP.assign(colour=SHOP.colour.where(SHOP.split == "train", "amber")))
        == model
    )

    run, new = (
        tmp_path / "a" / "run",
        pd.DataFrame({"message": ["my courier", "my login"], "colour": "teal", "price": 0}),
    )
    new.to_csv(tmp_path / "new.csv", index=False)
    assert not main(["predict", str(run), "--data", f"{tmp_path}/new.csv", "--out", f"{tmp_path}/out.csv", "--local"])
    assert pd.read_csv(tmp_path / "out.csv").prediction.tolist() == ["late", "access"]
    assert TMLCClassifier.load(run).predict(new).tolist() == ["late", "access"]
    SHOP.assign(price=9.5, target=Y).drop(columns="split").to_csv(tmp_path / "later.csv", index=False)
    assert not main(["evaluate", str(run), "--data", f"{tmp_path}/later.csv", "--local"])  # by topic, not target
    assert load_views(run / "data.yaml").labels.tolist() == SHOP.topic.tolist()


def test_test_rows_take_the_group_of_training(tmp_path, capsys):
    def write_table(name, cages):
        frame = pd.DataFrame({"a": RNG.normal(size=N), "b": RNG.normal(size=N), "cage": cages, "label": Y})
        frame.to_csv(tmp_path / name, index=False)
        return str(tmp_path / name)

    # Of the later rows, 30 are from known cages. The first 10 of each file have no cage, so each is a singleton group.
    train_path, new_path = (
        write_table(f"{first_cage}.csv", [None] * 10 + [first_cage + i // 2 for i in range(80)])
        for first_cage in (0, 25)
    )
    (spec := tmp_path / "data.yaml").write_text(f"files:\n- {{path: {train_path}, group: cage}}")
    assert not main(["train", "--data", str(spec), "--test-data", new_path, "--out", f"{tmp_path}/run", "--local"])
    assert "Left out: 30 row(s) of groups" in capsys.readouterr().out
    assert not main(["evaluate", f"{tmp_path}/run", "--data", new_path, "--local"])
    assert "Left out: 30 row(s) of groups" in capsys.readouterr().out


def test_the_estimator_takes_a_raw_frame():
    x, train_mask = SHOP[["price", "colour", "message"]], SHOP.split == "train"
    assert (
        TMLCClassifier().fit(x[train_mask], SHOP.topic[train_mask]).score(x[~train_mask], SHOP.topic[~train_mask]) == 1
    )


@pytest.fixture
def embedded(tmp_path):
    """A source with an embedding view, from a sentence model that counts six words, and the expected matrix."""
    transformers = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import BoW

    vocabulary = WORDS.ravel().tolist()
    transformers.SentenceTransformer(modules=[BoW(vocabulary)], device="cpu").save(f"{tmp_path}/model")
    SHOP.assign(message=[None, *SHOP.message[1:]]).to_csv(tmp_path / "shop.csv", index=False)
    expected = np.array([[word in text for word in vocabulary] for text in SHOP.message], np.float32)
    expected[0] = np.nan
    return open_source(tmp_path / "shop.csv", ReadOptions(label="topic", embed=f"{tmp_path}/model")), expected


@pytest.mark.filterwarnings("ignore")
def test_a_sentence_model_adds_a_view(embedded):
    source, expected = embedded
    assert source.schema[-1].name == "message_embedding"
    np.testing.assert_array_equal(read_all_rows(source)[-1], expected)
    np.testing.assert_array_equal(next(source.iter_batches(5)).views[-1], expected[5:])


ON_RAY = """
import pickle, sys
from pathlib import Path
from tmlc_dist.distributed import cluster, reading
from tmlc_dist.workflows.execution import compute_embeddings

source = pickle.loads(Path(sys.argv[1]).read_bytes())
with cluster.open_session():
    compute_embeddings(source, local=False)
    assert "sentence_transformers" not in sys.modules  # only the actors load the model
    Path(sys.argv[1]).write_bytes(pickle.dumps(list(reading.read_shard(source, 0, source.n_rows))))
"""


@pytest.mark.ray
@pytest.mark.filterwarnings("ignore")
def test_ray_data_embeds_in_order_and_carries_sparse_views(embedded, head, tmp_path, embedding_cache):
    (source, expected), (directory, env), pickle_path = embedded, head, tmp_path / "exchange.pickle"
    env = env | {"TMLC_EMBEDDING_CACHE": str(embedding_cache)}
    pickle_path.write_bytes(pickle.dumps(source))
    subprocess.run([sys.executable, "-c", ON_RAY, pickle_path], cwd=directory, env=env, check=True)
    (batch,) = pickle.loads(pickle_path.read_bytes())
    np.testing.assert_array_equal(batch.views[-1], expected)
    assert list(embedding_cache.glob("embedding-*/*.bin"))
    assert batch.views[1].format == "csr"
    np.testing.assert_array_equal(batch.views[1].toarray(), read_all_rows(source)[1].toarray())
