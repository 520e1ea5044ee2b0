"""The users' queries that a run stores."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

from pinsage.training.query import QueryEncoder
from recommender import Recommender


@pytest.fixture(params=["run_dir", "shop_run"])
def model(request):
    return Recommender.load(request.getfixturevalue(request.param))


def remove_stored_queries(model):
    return replace(model, network=replace(model.network, user_embeddings=None))


def test_known_users_are_served_without_the_encoder(model, monkeypatch):
    expected = remove_stored_queries(model).recommend_all()
    monkeypatch.delattr(QueryEncoder, "forward")
    assert_frame_equal(model.recommend_all(), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_part_of_a_history_is_encoded_again(model, seed):
    histories = model.run.log.histories
    histories = histories[np.flatnonzero(histories.lengths > 2)]
    start_shifts, end_shifts = np.random.default_rng(seed).integers(2, size=(2, len(histories)))
    parts = replace(
        histories, starts=histories.starts + start_shifts, ends=histories.ends - end_shifts
    )
    encoder = remove_stored_queries(model).network
    for row in range(20):
        part = parts[row : row + 1]
        torch.testing.assert_close(
            model.network.queries(part), encoder.queries(part), atol=1e-4, rtol=0
        )


def test_added_event_changes_the_query_before_and_after_saving(model, tmp_path):
    user = model.user_ids[0]
    item = model.recommend(user)["item_id"].iloc[-1]
    updated = model.with_events(pd.DataFrame({"user_id": [user], "item_id": [item]}))
    expected = remove_stored_queries(updated).embed_users([user])
    updated.save(tmp_path / "run")
    assert not np.allclose(model.embed_users([user]), expected, atol=1e-3)
    assert_frame_equal(updated.embed_users([user]), expected, atol=1e-4)
    assert_frame_equal(Recommender.load(tmp_path / "run").embed_users([user]), expected, atol=1e-4)
