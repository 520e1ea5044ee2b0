import pytest
import torch
from helpers import build_session_log, build_training_log
from hypothesis import given
from hypothesis import strategies as st
from training_helpers import assert_close_with_gradients, create_step_pairs

from losses import LOSSES, batch_loss, hinge

MARGIN = 0.7
HISTORIES = [[0, 1, 2, 3, 4, 5, 6], [7, 8], [11, 10, 9]]
SETTINGS = {
    "batch_size": 48,
    "history_length": 4,
    "num_negatives": 9,
    "hard_negative_rank": 1,
    "mask_met": False,
}


def create_inputs(pairs, seed=0):
    """Return random queries, item embeddings and biases."""
    torch.manual_seed(seed)
    shapes = [(len(pairs.latest), 3), (12, 3), (12,)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def compute_loss_by_loop(queries, embeddings, biases, pairs, loss, get_seen, get_prior):
    positives, negatives, _ = pairs
    losses = []
    for q, (latest, *items) in enumerate(pairs.latest_and_positives.tolist()):
        shared = zip(negatives.shared.tolist(), negatives.shared_weights, strict=True)
        candidates = [(item, weight) for item, weight in shared if item not in get_seen(latest)]
        candidates += zip(negatives.per_query[q].tolist(), negatives.per_query_weights, strict=True)
        candidates = [(item, weight) for item, weight in candidates if item not in (latest, *items)]
        scores = embeddings @ queries[q] + biases + get_prior(latest)
        for positive, correction in zip(items, positives.sampling_correction[q], strict=True):
            mean_hinge = torch.zeros(())
            odds = torch.zeros(())
            for negative, weight in candidates:
                difference = scores[negative] - scores[positive]
                mean_hinge = mean_hinge + weight * (difference + MARGIN).relu()
                odds = odds + weight * (difference / MARGIN).exp()
            values = {
                "hinge": mean_hinge,
                "rank-hinge": (correction * mean_hinge / MARGIN).log1p(),
                "softmax": (correction * odds).log1p(),
            }
            losses.append(values[loss.removeprefix("fused-")] * (positive != latest))
    return torch.stack(losses).mean()


def test_hinge_matches_worked_example():
    negatives = torch.tensor([0.5, 1.5, 1.75, 3])
    assert hinge(torch.tensor(2.0), negatives, 0.5).tolist() == [0, 0, 0.25, 1.5]


@given(st.integers(0, 1000), st.sampled_from(["pool", "visits"]), st.integers(1, 5), st.booleans())
def test_fused_rank_hinge_matches_plain_form(seed, encoder, num_positives, mask_met):
    settings = {
        "query_encoder": encoder,
        "num_positives": num_positives,
        "mask_met": mask_met,
        "shuffled_share": 0.5,
    }
    pairs = create_step_pairs(build_training_log(HISTORIES), **SETTINGS | settings)[seed]
    inputs = create_inputs(pairs, seed)
    fused = batch_loss(*inputs, pairs, "fused-rank-hinge", MARGIN, "none")
    plain = batch_loss(*inputs, pairs, "rank-hinge", MARGIN, "none")
    assert_close_with_gradients(fused, plain, inputs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"negatives": "single"},
        {"mask_met": True},
        {"mask_met": True, "query": "latest"},
        {"hard_negatives": 2},
    ],
    ids=str,
)
def test_next_event_loss_matches_loop(loss, settings):
    def get_seen(latest):
        history = next(items for items in HISTORIES if latest in items)
        return history[: history.index(latest)] if "mask_met" in settings else []

    pairs = create_step_pairs(build_training_log(HISTORIES), **SETTINGS | settings)[150]
    inputs = create_inputs(pairs)
    expected = compute_loss_by_loop(*inputs, pairs, loss, get_seen, lambda _: 0)
    assert_close_with_gradients(batch_loss(*inputs, pairs, loss, MARGIN), expected, inputs)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "settings", [{}, {"mask_met": False}, {"negatives": "single"}, {"hard_negatives": 2}], ids=str
)
def test_session_loss_adds_popularity_prior_and_masks_seen_items(loss, settings):
    log = build_session_log([[0, 1], [2, 3, 4], [5, 6]], [[7], [8]], [[11, 10], [9]])
    settings = (
        SETTINGS | {"mask_met": True, "query_encoder": "visits", "num_positives": 2} | settings
    )
    step_pairs = create_step_pairs(log, **settings)
    seen_by_latest = {1: range(5), 4: range(7), 7: [7, 8], 10: [9, 10, 11]}
    prior = torch.from_numpy(step_pairs.popularity.prior)
    pairs = step_pairs[150]
    inputs = create_inputs(pairs)
    expected = compute_loss_by_loop(
        *inputs,
        pairs,
        loss,
        lambda latest: seen_by_latest[latest] if settings["mask_met"] else [],
        lambda latest: prior[2 if latest == 4 else 1],
    )
    assert_close_with_gradients(batch_loss(*inputs, pairs, loss, MARGIN), expected, inputs)
