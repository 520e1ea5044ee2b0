from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import SECONDS_PER_DAY, SMALL_CONFIG, START_TIMESTAMP, preprocess_log

from pinsage.ranking.related import CosineScorer, build_related_scorer
from pinsage.system.console import InputError
from recommender import Recommender
from train import train


def test_related_items_come_from_the_cluster_and_are_not_bestsellers(tmp_path):
    # Each basket has three items of a cluster of eight, and one of the five bestsellers, 200 to 204.
    rng = np.random.default_rng(0)
    rows = []
    for user in range(500):
        for day in range(4):
            cluster = user % 25
            basket = [*(8 * cluster + rng.choice(8, 3, replace=False)), 200 + rng.integers(5)]
            rows += [(user, item, START_TIMESTAMP + day * SECONDS_PER_DAY) for item in basket]
    preprocess_log(tmp_path, pd.DataFrame(rows, columns=["user", "item", "time"]), "--time", "time")
    model = Recommender.load(train(tmp_path, **SMALL_CONFIG))
    pairs = model.similar_all(5)[["item_id", "similar_id"]].astype(int).query("item_id < 200")
    assert (pairs["item_id"] // 8 == pairs["similar_id"] // 8).mean() > 0.8
    assert (pairs["similar_id"] >= 200).mean() < 0.05


def test_run_without_blend_defaults_to_cosine_and_rejects_blend(recommender):
    run = replace(recommender.run, counts=None, blend={})
    assert isinstance(build_related_scorer(run, recommender.network), CosineScorer)
    with pytest.raises(InputError, match="no blend"):
        build_related_scorer(run, recommender.network, "blend")


def test_unknown_method_is_rejected(recommender):
    with pytest.raises(InputError, match="blend or cosine, got 'dot'"):
        build_related_scorer(recommender.run, recommender.network, "dot")
