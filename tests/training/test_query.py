from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import build_session_log, build_timed_histories, build_training_log

from pinsage.data.histories import Histories
from pinsage.training.query import QueryEncoder


@pytest.mark.parametrize("kind", ["mean", "pool", "attention"])
@pytest.mark.parametrize("length", [5, 1])
def test_sliding_query_reads_only_its_own_users_past(kind, length):
    events = build_training_log([[0, 1], [2, 3, 4]]).histories
    embeddings = torch.randn(5, 8)
    encoder = QueryEncoder(kind, 8, length, context=length > 1).eval()
    window = events.build_window(np.arange(5)[None], np.array([[0, 1, 0, 1, 2]]), -np.inf)
    prefixes = replace(events, starts=np.array([0, 0, 2, 2, 2]), ends=np.arange(1, 6))
    expected = encoder(embeddings, prefixes.recent(length))
    torch.testing.assert_close(encoder(embeddings, window, slice(None)), expected)


@pytest.mark.parametrize("split", ["last-visit", "random"])
def test_order_within_a_session_changes_no_query(split):
    log = build_session_log(
        [[0, 1, 2], [3, 4]],
        [[2, 0, 1], [4, 3]],
        [[3, 4], [0, 1, 2]],
        [[0, 1, 5], [3, 4]],
        split=split,
    )
    window = log.histories.recent(7, log.question.max_time_gap)
    first, *others = QueryEncoder("visits", 8, 7).eval()(torch.randn(6, 8), window)
    is_equal = [torch.allclose(first, other, atol=1e-6) for other in others]
    assert is_equal == [True, split == "random", False]


def test_padding_changes_no_query():
    histories = build_session_log([[0, 1], [2]]).histories
    embeddings = torch.randn(3, 8)
    encoder = QueryEncoder("visits", 8, 9).eval()
    expected = encoder(embeddings, histories.recent(3, 0))
    torch.testing.assert_close(encoder(embeddings, histories.recent(9, 0)), expected)


def test_time_after_training_is_in_no_period():
    encoder = QueryEncoder("pool", 8, 4).eval()
    embeddings = torch.randn(1, 8)
    encoder.context.fit(build_timed_histories([(0, time) for time in range(100)]))
    inside, last, after = encoder(
        embeddings, build_timed_histories([(0, 50)], [(0, 99)], [(0, 100)]).recent(4)
    )
    (undated,) = encoder(embeddings, Histories.from_items(np.array([0])).recent(4))
    torch.testing.assert_close(after, undated)
    assert not torch.allclose(last, undated)
    assert not torch.allclose(inside, last)


@pytest.mark.parametrize("context", [True, False])
def test_query_reads_ratings_and_gaps_only_with_context(context):
    train = build_timed_histories([(0, n**2) for n in range(100)])
    histories = build_timed_histories(*([(0, 10**5), (0, 10**5 + gap)] for gap in (1, 1, 190)))
    window = replace(histories, ratings=np.array([1, 1, 1, 4, 1, 1], np.float32)).recent(2)
    encoder = QueryEncoder("pool", 8, 2, context=context).eval()
    if context:
        encoder.context.fit(replace(train, ratings=np.arange(100, dtype=np.float32) % 5))
    first, *others = encoder(torch.randn(1, 8), window)
    assert [torch.allclose(first, other, atol=1e-6) for other in others] == [not context] * 2


@pytest.mark.parametrize("kind", ["pool", "attention", "visits"])
def test_query_reads_event_types(kind):
    histories = build_timed_histories([(0, 0), (1, 1)], [(0, 0), (1, 1)])
    window = replace(histories, types=np.array([0, 0, 1, 0], np.int8)).recent(2)
    encoder = QueryEncoder(kind, 8, 2, num_event_types=2).eval()
    for parameter in encoder.parameters():
        torch.nn.init.normal_(parameter)
    assert not torch.allclose(*encoder(torch.randn(2, 8), window))


@pytest.mark.parametrize(("num_event_types", "is_learned"), [(0, False), (1, False), (3, True)])
def test_session_scales_are_learned_only_to_weigh_event_types(num_event_types, is_learned):
    window = build_session_log([[0, 1], [2]]).histories.recent(3, 0.0)
    encoder = QueryEncoder("visits", 8, 3, num_event_types=num_event_types)
    assert encoder(torch.randn(3, 8), window).requires_grad == is_learned
