"""New and changed items: `with_items`, `embed` and `--new-items`."""

import numpy as np
import pandas as pd
import pytest
from helpers import (
    SECONDS_PER_DAY,
    SMALL_CONFIG,
    START_TIMESTAMP,
    call_script,
    generate_shop_log,
    get_error_message,
)
from pandas.testing import assert_frame_equal

import recommend
from pinsage.system.console import InputError
from recommender import Recommender

COPY_OF_77 = pd.DataFrame(
    {"item_id": ["copy"], "title": "Saga3 Épisode 2", "year": "1971", "genre": "Horror"}
)
ITEM_IDS = pd.Index([f"{item:03d}" for item in range(40)], name="code")
CATALOG = pd.DataFrame(
    {
        "code": ITEM_IDS,
        "name": [f"crème {item % 4}" for item in range(40)],
        "tags": ["a|b", "b", "c", ""] * 10,
        "price": np.arange(40) / 4,
    }
)
IMAGE_VECTORS = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), ITEM_IDS)
TEXT_VECTORS = pd.DataFrame(np.random.default_rng(1).normal(size=(40, 5)), ITEM_IDS)
NEW_ITEM = CATALOG[7:8].assign(code="040")
NEW_VECTORS = [vectors[7:8].set_axis(["040"]) for vectors in (IMAGE_VECTORS, TEXT_VECTORS)]


@pytest.fixture(scope="module")
def model():
    """Has zero-padded item ids, a catalog with its own id column, and every kind of feature."""
    events = generate_shop_log(60, 40)
    events["item"] = ITEM_IDS[events["item"]]
    features = {"text": "name", "category": "tags", "numeric": "price"}
    return Recommender.fit(
        events,
        user="user",
        item="item",
        time="time",
        items=CATALOG,
        item_key="code",
        vectors=[IMAGE_VECTORS, TEXT_VECTORS],
        encoding="cp1252",
        degree_feature=True,
        **features,
        **SMALL_CONFIG,
    )


def get_changed_ids(old_model, new_model):
    old_vectors = old_model.item_vectors().reindex(new_model.item_ids)
    return set(new_model.item_ids[(new_model.item_vectors() != old_vectors).any(axis=1)])


def test_unchanged_or_empty_catalog_changes_nothing(model):
    catalogs = [CATALOG, CATALOG.astype({"code": int})[::-1], CATALOG[:0], pd.DataFrame()]
    catalogs.append(pd.concat([CATALOG, NEW_ITEM.assign(code=None)]))  # a row with no id is skipped
    for catalog in catalogs:
        for vectors in (None, [IMAGE_VECTORS, TEXT_VECTORS]):
            updated = model.with_items(catalog, vectors=vectors)
            assert get_changed_ids(model, updated) == set()
            assert_frame_equal(updated.items, model.items)
    assert_frame_equal(updated.recommend_all(), model.recommend_all())


def test_only_new_and_changed_items_are_embedded(model, caplog):
    catalog = pd.concat([CATALOG, NEW_ITEM], ignore_index=True)
    catalog.loc[1, "name"] = "crème 3 crème 2"
    catalog.loc[2, "tags"] = "a"
    catalog.loc[3, "price"] = 9.5
    vectors = [pd.concat([NEW_VECTORS[0], -IMAGE_VECTORS[4:5]]), NEW_VECTORS[1]]
    updated = model.with_items(catalog, vectors=vectors)
    assert "adds 1 items; 4 known items have changed features, and 36 are unchanged" in caplog.text
    assert get_changed_ids(model, updated) == {"001", "002", "003", "004", "040"}
    items = updated.items.set_index("item_id")
    assert items.at["001", "title"] == "crème 3 crème 2"
    assert items.loc[["002", "040"], "tags"].fillna("").tolist() == ["a", ""]
    assert "040" in set(updated.recommend(0, k=41)["item_id"])  # although it has no event


def test_giving_a_day_twice_changes_nothing(model, caplog):
    catalog = pd.concat([CATALOG, NEW_ITEM]).assign(
        price=lambda items: items["price"].clip(upper=9)
    )
    events = pd.DataFrame(
        {"user": [1, 2, 3], "item": [40, 5, 999], "time": START_TIMESTAMP + 100 * SECONDS_PER_DAY}
    )
    once = model.with_items(catalog, events, NEW_VECTORS)
    assert "1 rows with an unknown item" in caplog.text
    twice = once.with_items(catalog, events, NEW_VECTORS)
    assert_frame_equal(twice.item_vectors(), once.item_vectors())
    assert_frame_equal(twice.recommend_all(), once.recommend_all())


def test_script_reads_a_catalog_with_the_training_names_and_encoding(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("run")
    variant_rows = pd.concat([CATALOG, NEW_ITEM.assign(tags="a"), NEW_ITEM.assign(tags="c")])
    variant_rows.to_csv("catalog.csv", index=False, encoding="cp1252")
    NEW_VECTORS[0].to_csv("image.csv", index_label="code")
    np.savez("text.npz", ids=["040"], vectors=NEW_VECTORS[1])
    flags = ["--new-items", "catalog.csv", "--new-vectors", "image.csv", "--save", "saved"]
    assert "has 2 vector features" in get_error_message(recommend, "run", *flags)
    call_script(recommend, "run", *flags, "--new-vectors", "text.npz")
    expected = model.with_items(NEW_ITEM.assign(tags="a|c"), vectors=NEW_VECTORS)
    saved = Recommender.load("saved")
    assert_frame_equal(saved.items, expected.items)
    assert_frame_equal(saved.item_vectors(), expected.item_vectors(), atol=1e-5)


@pytest.mark.parametrize(
    ("items", "vectors", "message"),
    [
        (NEW_ITEM, None, "requires vectors of 3 numbers .* got none"),
        (NEW_ITEM, NEW_VECTORS[::-1], "requires vectors of 3 numbers .* got 5 numbers"),
        (NEW_ITEM, [IMAGE_VECTORS, TEXT_VECTORS], "none of its items"),
        (NEW_ITEM.drop(columns="price"), NEW_VECTORS, "no column 'price'"),
        (NEW_ITEM.drop(columns="code"), NEW_VECTORS, "no column 'code' or 'item' or 'item_id'"),
    ],
)
def test_invalid_catalog_is_rejected(model, items, vectors, message):
    with pytest.raises(InputError, match=message):
        model.with_items(items, vectors=vectors)


def test_catalog_may_lack_a_header_if_the_training_catalog_did(tmp_path, capsys):
    catalog = CATALOG.astype({"code": int})[["code", "name"]]
    path = tmp_path / "catalog.csv"
    catalog.to_csv(path, header=False, index=False)
    flags = {
        "user": "user",
        "item": "item",
        "items": path,
        "item_columns": "item,name",
        "text": "name",
    }
    Recommender.fit(generate_shop_log(60, 40), tmp_path / "run", **flags, **SMALL_CONFIG)
    path.write_text("40,new\n" + path.read_text("utf-8"), "utf-8")
    call_script(recommend, tmp_path / "run", "--user", 1, "--new-items", path)
    assert "adds 1 items; 0 known items have changed" in capsys.readouterr().out


def test_movielens_catalog_is_read_as_it_was_for_training(movielens, run_dir, capsys):
    call_script(recommend, run_dir, "--user", 1, "--new-items", movielens / "movies.dat")
    assert "adds 0 items; 0 known items have changed" in capsys.readouterr().out


def test_movie_title_may_carry_its_year(recommender):
    movies = pd.DataFrame(
        {"movieId": ["copy"], "title": "Saga3 Épisode 2 (1971)", "genres": "Horror"}
    )
    assert_frame_equal(recommender.embed(movies), recommender.embed(COPY_OF_77))
    assert_frame_equal(
        recommender.with_items(movies).items, recommender.with_items(COPY_OF_77).items
    )


def test_new_item_is_near_its_copy_and_moves_no_old_item(recommender):
    updated = recommender.with_items(COPY_OF_77)
    assert "77" in set(updated.similar_items("copy", k=5)["item_id"])
    assert get_changed_ids(recommender, updated) == {"copy"}
    assert_frame_equal(updated.item_vectors()[-1:], recommender.embed(COPY_OF_77))


@pytest.mark.parametrize("cluster", [1, 6])
def test_first_events_embed_a_new_item_that_has_no_features(recommender, cluster):
    first_id = 25 * cluster + 1
    rows = [
        (f"new{user}", item)
        for user in range(5)
        for item in (first_id + user, "copy", first_id + 6 + user)
    ]
    events = pd.DataFrame(rows, columns=["user_id", "item_id"])
    updated = recommender.with_items(COPY_OF_77.assign(title="", year="", genre=""), events)
    related_ids = updated.similar_items("copy", method="cosine")["item_id"].astype(int)
    assert ((related_ids - 1) // 25).mode()[0] == cluster
    assert "copy" not in set(updated.recommend("new0", k=999)["item_id"])


def test_new_item_without_events_is_recommended_after_its_copy(recommender):
    updated = recommender.with_items(COPY_OF_77)
    assert "copy" in set(updated.recommend(history=[77, 78], k=30)["item_id"])
    old_popularity = recommender.run.counts.trend.log_popularity[-1, -1]
    assert updated.run.counts.trend.log_popularity[-1, -1, -1] > old_popularity.min()


def test_without_id_embeddings_a_new_copy_equals_an_isolated_item():
    events = pd.DataFrame({"user": list("1111222223"), "item": list("abcdbcaded")})
    events["price"] = events["item"].map(ord)
    vectors = pd.DataFrame(np.eye(4), index=list("abcd"))
    flags = {"user": "user", "item": "item", "numeric": "price", "split": "last-event"}
    model = Recommender.fit(events, vectors=vectors, preset="paper", **flags, **SMALL_CONFIG)
    # Item e has no vector and no training event.
    items = pd.DataFrame({"item_id": ["x", "a"], "price": [ord("e"), ord("a")]})
    embeddings = model.embed(items, vectors=vectors)
    np.testing.assert_allclose(embeddings.loc["x"], model.item_vectors().loc["e"], atol=1e-5)
