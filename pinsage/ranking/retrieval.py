"""Score every item for each history, and select the top K.

Recommendation, evaluation and the blend's fit all go through `iterate_scores`. It works on the
scorer's device, and only results are copied to the host.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pinsage.data.histories import Histories
from pinsage.ranking.scorers import HISTORIES_PER_BLOCK, Scorer, encode_histories
from pinsage.ranking.terms import (
    FLOATS_PER_CHUNK,
    Cache,
    ItemPairs,
    TermScorer,
    create_score_buffer,
    fill_scores,
    flatten_scores,
    split_range,
    to_tensor,
)
from pinsage.system.background import run_in_threads

PairArrays = tuple[np.ndarray, np.ndarray]  # `(row_indices, items)`

MIN_CHUNK_ROWS = 256  # the histories of a chunk share one pass over the item embeddings
MAX_CHUNK_FLOATS = 1 << 26
# A CPU scores in several threads, each with its own histories and buffers. At 100,000 items that
# is 1.4 times as fast as threads that share each operation. A larger catalog saves the memory.
MAX_THREADED_ITEMS = 250_000
MIN_THREAD_ROWS = 256
MAX_THREADS = 4  # more would mostly wait for the interpreter's lock
GROUP_SIZE = 8  # columns, in `select_top_k`
MIN_GROUPED_SCORES = 20_000


@dataclass(frozen=True)
class ItemFilter:
    """Which items each history may be recommended. The score of any other item becomes -inf.

    Attributes:
        include_seen: whether a history's own items are candidates.
        allowed: `(items,)` mask of the candidates of all the histories.
        only: the candidates of each history. A history with no pair has none.
        exclude: pairs that are no candidates.
        item_offsets: `(items,)` values to add to every history's scores.
    """

    include_seen: bool = False
    allowed: np.ndarray | None = None
    only: PairArrays | None = None
    exclude: PairArrays | None = None
    item_offsets: np.ndarray | None = None

    def build_column_offsets(self, device: torch.device) -> Tensor | None:
        """Return `item_offsets` with -inf for the items that are not `allowed`, if either is set."""
        offsets = self.item_offsets
        if self.allowed is not None:
            offsets = np.where(self.allowed, 0 if offsets is None else offsets, -np.inf)
        return None if offsets is None else to_tensor(offsets.astype(np.float32), device)

    def build_excluded_pairs(
        self, histories: Histories, block: slice, device: torch.device
    ) -> list[ItemPairs]:
        """Return the seen and the `exclude` pairs of `histories`, which are the rows `block`."""
        arrays = [] if self.include_seen else [histories.get_seen_pairs()]
        if self.exclude is not None:
            arrays.append(select_pairs(self.exclude, block))
        return [ItemPairs.from_arrays(*pairs, block.stop - block.start, device) for pairs in arrays]


def select_pairs(pairs: PairArrays, rows: slice) -> PairArrays:
    """Return the pairs of the histories in `rows`, with row indices that count from its start."""
    row_indices, items = pairs
    keep_mask = (row_indices >= rows.start) & (row_indices < rows.stop)
    return row_indices[keep_mask] - rows.start, items[keep_mask]


def _get_chunk_size(num_items: int, output_count: int, device: torch.device) -> int:
    """Return the number of histories whose scores are computed together."""
    chunk_size = max(MIN_CHUNK_ROWS, FLOATS_PER_CHUNK[device.type] // num_items)
    return max(1, min(chunk_size, MAX_CHUNK_FLOATS // (num_items * output_count)))


def iterate_scores(
    scorers: Sequence[Scorer],
    histories: Histories,
    item_filter: ItemFilter,
    cache: Cache | None = None,
    part: slice = slice(None),
) -> Iterator[tuple[slice, list[Tensor]]]:
    """Yield a slice of `histories` at a time, with each scorer's filtered `(rows, items)` scores.

    The scorers must be on one device. They share the work that they have in common. The next chunk
    overwrites the scores.

    Args:
        cache: keeps the encodings for later calls with the same `histories`, which are then
            encoded in one block. The scorers' networks and statistics must outlive it.
        part: the histories to score.
    """
    start, stop, _ = part.indices(len(histories))
    block_size = HISTORIES_PER_BLOCK if cache is None else max(1, len(histories))
    for block_start in range(start, stop, block_size):
        block = slice(block_start, min(block_start + block_size, stop))
        block_histories = histories[block]
        block_cache = {} if cache is None else cache
        row_count = len(block_histories)
        encodings = [encode_histories(scorer, block_histories, block_cache) for scorer in scorers]
        device = encodings[0].offsets.device
        num_items = encodings[0].offsets.shape[1]
        if block.start == start:
            column_offsets = item_filter.build_column_offsets(device)
            chunk_size = min(row_count, _get_chunk_size(num_items, len(scorers), device))
            buffers = [create_score_buffer(chunk_size, num_items, device) for _ in scorers]
        excluded = item_filter.build_excluded_pairs(block_histories, block, device)
        only = None
        if item_filter.only is not None:
            only = ItemPairs.from_arrays(*select_pairs(item_filter.only, block), row_count, device)

        for rows in split_range(row_count, chunk_size):
            outputs = [buffer[: rows.stop - rows.start] for buffer in buffers]
            fill_scores(encodings, rows, outputs)
            for scores in outputs:
                _filter_scores(scores, rows, column_offsets, only, excluded)
            yield slice(block.start + rows.start, block.start + rows.stop), outputs


def reduce_scores(
    reduce: Callable[[slice, Tensor], tuple[Tensor, ...]],
    scorers: Sequence[Scorer],
    histories: Histories,
    item_filter: ItemFilter,
    cache: Cache | None = None,
) -> list[Tensor]:
    """Apply `reduce(rows, scores)` to every chunk of `iterate_scores`, and join what it returns.

    Each tensor is concatenated over the chunks, and stacked over the scorers. `histories` must not
    be empty, and `reduce` may be called from several threads.
    """

    def reduce_part(part: slice) -> list[list[Tensor]]:
        chunks = []
        for rows, outputs in iterate_scores(scorers, histories, item_filter, cache, part):
            results = [reduce(rows, scores) for scores in outputs]
            chunks.append([torch.stack(tensors) for tensors in zip(*results, strict=True)])
        return chunks

    thread_count = _select_thread_count(scorers, histories) if cache is None else 1
    parts = split_range(len(histories), -(-len(histories) // thread_count))
    part_chunks = run_in_threads([partial(reduce_part, part) for part in parts])
    chunks = [chunk for part in part_chunks for chunk in part]
    return [torch.cat(tensors, dim=1) for tensors in zip(*chunks, strict=True)]


def _select_thread_count(scorers: Sequence[Scorer], histories: Histories) -> int:
    thread_count = min(torch.get_num_threads(), MAX_THREADS, len(histories) // MIN_THREAD_ROWS)
    if thread_count < 2 or not all(isinstance(scorer, TermScorer) for scorer in scorers):
        return 1
    # This also builds the tables, which each thread would otherwise build for itself.
    offsets = [encode_histories(scorer, histories[:1], {}).offsets for scorer in scorers][0]
    return thread_count if offsets.is_cpu and offsets.shape[1] <= MAX_THREADED_ITEMS else 1


def _filter_scores(
    scores: Tensor,
    rows: slice,
    column_offsets: Tensor | None,
    only: ItemPairs | None,
    excluded: list[ItemPairs],
) -> None:
    row_stride = scores.stride(0)
    flat_scores = flatten_scores(scores)
    if column_offsets is not None:
        scores.add_(column_offsets)
    if only is not None:
        indices = only.get_flat_indices(rows, row_stride)
        kept_scores = flat_scores.index_select(0, indices)
        flat_scores.fill_(-torch.inf).scatter_(0, indices, kept_scores)
    for pairs in excluded:
        flat_scores.index_fill_(0, pairs.get_flat_indices(rows, row_stride), -torch.inf)


def select_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `scores.topk(k)`, for `(rows, items)` scores and any `k`.

    The top `k` lie in the `k` groups of columns with the highest maxima, and a CPU finds maxima
    faster than it selects. The gain is 1.4 times at 4,000 items, and 4 times at 100,000.
    """
    row_count, num_items = scores.shape
    is_small = num_items < 4 * k * GROUP_SIZE or row_count * num_items < MIN_GROUPED_SCORES
    if is_small or not scores.is_cpu:
        return scores.topk(min(k, num_items))
    group_count = num_items // GROUP_SIZE  # column c is in group c % group_count
    grouped_count = GROUP_SIZE * group_count  # the few later columns are in no group
    maxima = scores[:, :grouped_count].unflatten(1, (GROUP_SIZE, group_count)).amax(1)
    groups = select_top_k(maxima, k)[1]  # (rows, k)
    columns = groups[:, None] + torch.arange(0, grouped_count, group_count)[:, None]
    ungrouped = torch.arange(grouped_count, num_items).expand(row_count, -1)
    columns = torch.cat([columns.flatten(1), ungrouped], dim=1)
    values, indices = scores.gather(1, columns).topk(k)
    return values, columns.gather(1, indices)


def select_with_random_ties(scores: Tensor, k: int, generator: torch.Generator) -> Tensor:
    """Return each row's top `k` columns, or -1 where the score is -inf or NaN."""
    values, items = select_top_k(scores, k + 1)
    if values.shape[1] > k and (values[:, k] == values[:, k - 1]).any():
        noise = torch.rand(scores.shape, generator=generator, device=scores.device)
        threshold = values[:, k - 1, None]
        tied_items = noise.where(scores == threshold, -1).topk(k + 1).indices
        higher_counts = (values > threshold).sum(1, keepdim=True)
        tie_indices = torch.arange(k + 1, device=scores.device) - higher_counts
        items = items.where(tie_indices < 0, tied_items.gather(1, tie_indices.clamp(min=0)))
    return items.where(values > -torch.inf, -1)[:, :k]


def compute_top_items(
    scorers: Sequence[Scorer],
    histories: Histories,
    k: int,
    item_filter: ItemFilter,
    cache: Cache | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the top scores and their items as `(scorers, histories, k)`, on the scorers' device.

    `k` must not exceed the number of items. The other arguments are those of `iterate_scores`.
    """
    if not len(histories):
        return torch.empty(len(scorers), 0, k), torch.empty(len(scorers), 0, k, dtype=torch.int64)
    top_scores, top_items = reduce_scores(
        lambda _, scores: select_top_k(scores, k), scorers, histories, item_filter, cache
    )
    return top_scores, top_items


def select_top_items(
    scorer: Scorer,
    histories: Histories,
    num_items: int,
    k: int,
    include_seen: bool = False,
    allowed: np.ndarray | None = None,
    *,
    only: PairArrays | None = None,
    exclude: PairArrays | None = None,
    item_offsets: np.ndarray | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the `(histories, min(k, num_items))` top scores and their items, on the CPU.

    Where a history has fewer candidates, the remaining scores are -inf. The arguments from
    `include_seen` on are those of `ItemFilter`.
    """
    item_filter = ItemFilter(include_seen, allowed, only, exclude, item_offsets)
    k = min(k, num_items)
    if len(histories) == 1:  # one chunk, whose results need no gathering
        _, (scores,) = next(iterate_scores([scorer], histories, item_filter))
        top_scores, top_items = select_top_k(scores, k)
        return top_scores.cpu(), top_items.cpu()
    top_scores, top_items = compute_top_items([scorer], histories, k, item_filter)
    return top_scores[0].cpu(), top_items[0].cpu()


def score_pairs(
    scorer: Scorer, histories: Histories, row_indices: np.ndarray, items: np.ndarray
) -> Tensor:
    """Return `scorer(histories)[row_indices, items]` on the CPU, without scoring other items."""
    order = np.argsort(row_indices, kind="stable")
    used_rows, compact_rows = np.unique(row_indices[order], return_inverse=True)
    scores = np.empty(len(items), np.float32)
    for block in split_range(len(used_rows), HISTORIES_PER_BLOCK):
        encoded = encode_histories(scorer, histories[used_rows[block]], {})
        pair_range = slice(*compact_rows.searchsorted([block.start, block.stop]))
        pairs = ItemPairs.from_arrays(
            compact_rows[pair_range] - block.start,
            items[order[pair_range]],
            block.stop - block.start,
            encoded.offsets.device,
        )
        scores[order[pair_range]] = encoded.score_pairs(pairs).cpu().numpy()
    return torch.from_numpy(scores)
