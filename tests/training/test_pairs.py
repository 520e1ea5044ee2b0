from dataclasses import replace

import numpy as np
import pytest
from helpers import build_session_log, build_training_log
from hypothesis import given
from hypothesis import strategies as st
from training_helpers import create_step_pairs

from pinsage.data.protocol import SplitConfig
from pinsage.training.negatives import SharedNegatives, build_hard_negative_table

CO_INTERACTIONS = {(a, b) for items in ([3, 1, 2], [4, 0]) for a in items for b in items if a != b}


def collect_pairs(step_pairs, num_steps=1):
    """Return the set of (latest item, positive) that count in the loss."""
    rows = [
        row for step in range(num_steps) for row in step_pairs[step].latest_and_positives.tolist()
    ]
    return {(latest, item) for latest, item in rows if latest != item}


def collect_positives(step_pairs, num_steps=1):
    """Map each query's sorted items to the set of its positives."""
    result = {}
    for step in range(num_steps):
        positives = step_pairs[step].positives
        masks = positives.window.get_causal_mask(positives.query_ends)[:, 0]
        for items, mask, targets in zip(
            positives.window.items, masks, positives.items, strict=True
        ):
            result.setdefault(tuple(sorted(items[mask].tolist())), set()).update(targets.tolist())
    return result


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {(3, 1), (1, 2), (4, 0)}),
        ({"num_folds": 2}, {(3, 1), (1, 2), (4, 0)}),
        ({"pairs": "co-interaction"}, CO_INTERACTIONS),
        ({"shuffled_share": 1, "batch_size": 16}, CO_INTERACTIONS),
    ],
)
def test_pairs_come_from_one_users_history(settings, expected):
    step_pairs = create_step_pairs(
        build_training_log([[3, 1, 2], [5], [4, 0]]), **{"batch_size": 64} | settings
    )
    assert collect_pairs(step_pairs, 50) == expected


def test_pairs_file_replaces_the_histories(tmp_path):
    (tmp_path / "pairs.csv").write_text("query,item\n5,0\n2,4\n")
    step_pairs = create_step_pairs(
        build_training_log([[3, 1, 2], [5], [4, 0]]),
        query="latest",
        pairs_file=tmp_path / "pairs.csv",
    )
    assert collect_pairs(step_pairs) == {(5, 0), (2, 4)}


@pytest.mark.parametrize("num_positives", [1, 2, 5])
def test_session_positives_are_the_next_sessions_new_items(num_positives):
    log = build_session_log([[0, 1], [2, 1, 3, 4], [0], [5]], [[6, 7]], [[8], [7, 6]])
    step_pairs = create_step_pairs(
        log, query_encoder="visits", num_positives=num_positives, batch_size=300
    )
    expected = {(0, 1): {2, 3, 4}, (0, 0, 1, 1, 2, 3, 4): {5}, (8,): {6, 7}}
    assert collect_positives(step_pairs) == expected


def test_only_target_events_are_next_session_positives():
    log = build_session_log([[0, 1], [2, 1, 3]], [[4], [5]])
    is_target = np.array([True, False, False, True, True, True, False])
    log = replace(log, histories=replace(log.histories, is_target=is_target))
    step_pairs = create_step_pairs(log, query_encoder="visits", num_positives=2, batch_size=100)
    assert collect_positives(step_pairs) == {(0, 1): {1, 3}}


@given(
    st.lists(st.lists(st.integers(0, 30), min_size=2, unique=True), min_size=1, max_size=4),
    st.integers(0, 99),
)
def test_order_free_query_and_positives_are_disjoint_parts_of_one_history(histories, seed):
    log = build_session_log(*([items] for items in histories), split="random")
    step_pairs = create_step_pairs(
        log, query_encoder="visits", num_positives=4, batch_size=32, seed=seed
    )
    for query, positives in collect_positives(step_pairs).items():
        assert not positives & set(query)
        assert positives <= {
            item for items in histories if set(query) <= set(items) for item in items
        }


def test_order_free_query_gets_many_positives_and_any_item_can_be_one():
    log = build_session_log([list(range(40))], split="random")
    positives = create_step_pairs(log, query_encoder="visits", num_positives=4, batch_size=2000)[
        0
    ].positives
    assert {len(set(items)) for items in positives.items.tolist()} == {4}
    assert positives.items.unique().tolist() == list(range(40))


def test_shuffled_share_mixes_order_free_steps_into_session_training():
    log = build_session_log([[0, 1], [2]])
    step_pairs = create_step_pairs(log, query_encoder="visits", shuffled_share=0.25, batch_size=64)
    is_order_free = [len(step_pairs[step].positives.items.unique()) > 1 for step in range(200)]
    assert np.mean(is_order_free) == pytest.approx(0.25, abs=0.08)


def test_equal_times_are_shuffled_unless_row_order_is_kept():
    log = build_session_log([[0, 1], [2], [3, 4]], split="last-event")
    expected = {(0, 1), (1, 0), (0, 2), (1, 2), (2, 3), (2, 4), (3, 4), (4, 3)}
    assert collect_pairs(create_step_pairs(log, batch_size=16), 30) == expected
    in_row_order = create_step_pairs(replace(log, question=SplitConfig()), batch_size=16)
    assert collect_pairs(in_row_order, 30) == {(0, 1), (1, 2), (2, 3), (3, 4)}


def test_shuffled_bigram_ratio_separates_ordered_from_unordered_logs():
    rng = np.random.default_rng(0)
    ordered = build_training_log(
        [range(start, start + 40) for start in rng.integers(60, size=300)]
    ).train
    assert ordered.compute_shuffled_bigram_ratio() < 0.1
    assert ordered.shuffle(rng, 1).compute_shuffled_bigram_ratio() == pytest.approx(1, abs=0.1)


def test_context_dropout_hides_times_more_often_than_ratings(dataset):
    window = create_step_pairs(dataset.log, batch_size=40_000, history_length=4)[0].positives.window
    undated_fraction = window.times.isnan().all(1).float().mean()
    unrated_fraction = window.ratings.isnan().all(1).float().mean()
    assert 0.02 < unrated_fraction < undated_fraction < 0.5


def test_pairs_depend_only_on_rank_and_step(dataset):
    def sample(rank, step):
        return tuple(create_step_pairs(dataset.log, rank)[step].positives.items.flatten().tolist())

    assert len({sample(0, 0), sample(0, 0), sample(0, 1), sample(1, 0)}) == 3


def test_shared_negatives_estimate_the_catalog_mean():
    sampler = SharedNegatives(np.arange(20) ** 2, 8)
    rng = np.random.default_rng(0)
    mean_weights = np.zeros(20)
    for _ in range(20_000):
        items, weights = sampler.sample(rng)
        mean_weights[items] += weights / 20_000
    assert mean_weights[2:] == pytest.approx(1 / 20, rel=0.15)
    assert sampler.probabilities[19] > 3 * sampler.probabilities[2]


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=60), st.integers(1, 70))
def test_shared_negatives_are_distinct_and_every_item_can_be_drawn(degrees, count):
    sampler = SharedNegatives(np.array(degrees), count)
    items, _ = sampler.sample(np.random.default_rng(0))
    assert len(set(items)) == min(count, len(degrees))
    assert sampler.probabilities.min() > 0
    assert sampler.probabilities.sum() == pytest.approx(min(count, len(degrees)))


def test_items_of_different_strata_are_sometimes_drawn_together():
    sampler = SharedNegatives(np.ones(200), 50)
    rng = np.random.default_rng(0)
    was_drawn_with = np.zeros((200, 200), bool)
    for _ in range(500):
        items, _ = sampler.sample(rng)
        was_drawn_with[np.ix_(items, items)] = True
    assert was_drawn_with.sum(1).min() == 197  # all but the other three of its stratum


@pytest.mark.parametrize("negatives", ["shared", "single"])
def test_sampling_correction_is_the_rate_of_being_drawn_as_a_negative(negatives):
    log = build_training_log([[0, 1, 2]] * 30 + [[3, 4, 0], [5, 6, 7, 8]])
    step_pairs = create_step_pairs(log, batch_size=32, num_negatives=4, negatives=negatives)
    sampled_items = []
    for step in range(1000):
        batch = step_pairs[step].negatives
        sampled_items += [*batch.shared.tolist(), *batch.per_query[0].tolist()]
    rates = np.bincount(sampled_items) / 1000
    positives = step_pairs[0].positives
    assert positives.sampling_correction.numpy() / 9 == pytest.approx(
        rates[positives.items], abs=0.05
    )


def test_skipping_stays_within_the_users_history():
    log = build_training_log([[0, 1, 2, 3], [4, 5]])
    latest, items = create_step_pairs(log, query="latest", skip_prob=0.25, batch_size=40_000)[
        0
    ].latest_and_positives.T
    rates_after_first = items[latest == 0].bincount() / (latest == 0).sum()
    # A skip past the end falls back to the next item.
    assert rates_after_first.tolist() == pytest.approx(
        [0, 3 / 4 + 1 / 64, 3 / 16, 3 / 64], abs=0.015
    )
    assert set(items[latest == 2].tolist()) == {3}
    assert set(items[latest == 4].tolist()) == {5}


@pytest.mark.parametrize(("balance", "fraction"), [(0, 1 / 10), (0.5, 1 / 4)])
def test_user_balance_favors_short_histories(balance, fraction):
    log = build_training_log([[0, 1], list(range(2, 12))])
    pairs = create_step_pairs(
        log, query="latest", mask_met=False, user_balance=balance, batch_size=20_000
    )[0]
    assert (pairs.latest == 0).float().mean() == pytest.approx(fraction, abs=0.01)


def test_hard_negatives_come_from_the_middle_ranks():
    # Item 0 shares 40 users with each of items 1 to 10, 8 with 11 to 50, and 1 with 51 to 60.
    other_items = np.repeat(np.arange(1, 61), [40] * 10 + [8] * 40 + [1] * 10)
    log = build_training_log([[0, item] for item in other_items], 100)
    candidates = build_hard_negative_table(log, 0, min_rank=10, seed=0)[0]
    candidates = candidates[candidates != 0]
    assert len(candidates) > 15
    assert candidates.max() <= 60
    assert ((candidates > 10) & (candidates <= 50)).mean() > 0.8


def test_hard_negatives_belong_to_the_querys_latest_item():
    step_pairs = create_step_pairs(
        build_training_log([[0, 1, 2, 3]]), query="latest", hard_negatives=2, hard_negative_rank=1
    )
    step_pairs.hard_negatives = np.array([[2], [3], [0], [1]])
    pairs = step_pairs[0]
    assert (pairs.negatives.per_query == (pairs.latest[:, None] + 2) % 4).all()


def test_epoch_n_has_n_minus_one_hard_negatives(dataset):
    step_pairs = create_step_pairs(
        dataset.log, hard_negatives=2, hard_negative_rank=5, batches_per_epoch=10
    )
    counts = [int(step_pairs[step].own_shares.count_nonzero()) for step in (0, 9, 10, 20, 90)]
    assert counts == [0, 0, 1, 2, 2]
