"""The figures of report.py: learning curves, a map of the item embeddings, and a neighborhood."""

import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pinsage.ranking.comparison import RunGroup
from pinsage.ranking.content_similarity import decode_tags
from pinsage.ranking.run import Run
from pinsage.system.console import InputError, format_preview
from pinsage.system.storage import write_atomically

MAX_MAP_ITEMS = 1500  # the most popular
MAX_MAP_COLORS = 8
MAX_MAP_NAMES = 25
MAX_NAME_LENGTH = 30
NAME_SPACING = (0.33, 0.06)  # between two names on the map, as fractions of its width and height
MAX_PLOTTED_NEIGHBORS = 16
MAX_LEGEND_LABEL_LENGTH = 50
COLOR_COUNT = 10  # in Matplotlib's default cycle
MARKERS = "os^Dv"
LEGEND_ON_RIGHT: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a title with dollar signs is text, not a formula
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply `STYLE`. Create and save the figures inside this block."""
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # one for every character that the font lacks
        yield


def save_figure(figure: Figure, path: Path) -> None:
    """Save `figure` atomically, in the format of the suffix of `path`."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)


def plot_learning_curves(
    groups: Sequence[RunGroup], baseline_ndcgs: dict[str, float] | None = None
) -> Figure:
    """Plot each run's training loss and validation NDCG by step, in one color for each group.

    Each dataset and cutoff gets its own row of axes, since their values are not comparable.

    Args:
        baseline_ndcgs: Validation NDCG by baseline, drawn as horizontal lines.
    """
    groups_by_row = defaultdict(list)
    for group in groups:
        groups_by_row[group.dataset, group.runs[0].k].append(group)
    figure = Figure(figsize=(12, 4 * len(groups_by_row)))
    all_axes = figure.subplots(len(groups_by_row), 2, squeeze=False)
    for ((dataset, k), row_groups), axes in zip(groups_by_row.items(), all_axes, strict=True):
        prefix = f"Dataset {dataset}: " if "dataset" in groups[0].settings else ""
        _plot_curve_row(axes, row_groups, f"ndcg@{k}", prefix, baseline_ndcgs or {})
    return figure


def _plot_curve_row(
    axes_pair: Sequence[Axes],
    groups: Sequence[RunGroup],
    metric: str,
    title_prefix: str,
    baseline_ndcgs: dict[str, float],
) -> None:
    loss_axes, val_axes = axes_pair
    handles = []
    labels = []
    for index, group in enumerate(groups):
        marker = MARKERS[index // COLOR_COUNT % len(MARKERS)]
        style: dict[str, Any] = {"color": f"C{index}", "marker": marker, "markersize": 4}
        for run in group.runs:
            epochs = run.metrics["epochs"]
            steps = [epoch["steps"] for epoch in epochs]
            (line,) = loss_axes.plot(steps, [epoch["loss"] for epoch in epochs], **style)
            if "val" in epochs[0]:
                val_axes.plot(steps, [epoch["val"][metric] for epoch in epochs], **style)
        handles.append(line)
        labels.append(_format_group_label(group, groups))
    ranked_baselines = sorted(baseline_ndcgs.items(), key=lambda item: -item[1])
    for index, (name, ndcg) in enumerate(ranked_baselines, len(groups)):
        linestyle = "--" if index < COLOR_COUNT else ":"
        handles.append(val_axes.axhline(ndcg, color=f"C{index}", linestyle=linestyle, linewidth=1))
        labels.append(name)

    loss_names = ", ".join(dict.fromkeys(group.runs[0].config["loss"] for group in groups))
    loss_axes.set(xlabel="step", title=f"{title_prefix}Training loss ({loss_names})")
    val_axes.set(xlabel="step", title=f"Validation {metric}, network alone")
    for axes in axes_pair:
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    if val_axes.lines:
        val_axes.legend(handles, labels, **LEGEND_ON_RIGHT)
    else:
        val_axes.remove()
        loss_axes.legend(handles, labels, **LEGEND_ON_RIGHT)


def _format_group_label(group: RunGroup, peers: Sequence[RunGroup]) -> str:
    """Name `group` by the settings that vary among `peers`, or else by its directory."""
    label = ", ".join(
        f"{name} {value}"
        for name, value in group.settings.items()
        if any(peer.settings[name] != value for peer in peers)
    )
    if 0 < len(label) <= MAX_LEGEND_LABEL_LENGTH:
        return label
    return group.name[-MAX_LEGEND_LABEL_LENGTH:]


def get_item_labels(run: Run, column_name: str | None, items: np.ndarray) -> tuple[str, pd.Series]:
    """Return the name of a category or tag column, and the label of each of `items` in it.

    Of several tags, an item gets the rarest among the `MAX_MAP_COLORS` most frequent.

    Args:
        column_name: None selects the column whose label count is nearest to `MAX_MAP_COLORS`,
            and the name is "" if there is none.
    """
    column_indices = {
        column.name: index
        for index, column in enumerate(run.columns)
        if column.kind in ("category", "tags") and column.vocabulary
    }
    if column_name is not None and column_name not in column_indices:
        available = format_preview(column_indices, 40) or "none"
        raise InputError(f"--category: the run has no category {column_name!r}; it has {available}")
    if not column_indices:
        return "", pd.Series([""] * len(items))
    if column_name is None:
        index = min(
            column_indices.values(),
            key=lambda index: abs(len(run.columns[index].vocabulary) - MAX_MAP_COLORS),
        )
    else:
        index = column_indices[column_name]
    column = run.columns[index]
    feature = run.features[index]
    values = run.inputs[index].numpy()[items]
    if column.kind == "category":
        codes = np.array([-1, *feature.vocabulary])[values]
    else:
        has_tag = decode_tags(feature, values)  # (items, tags)
        frequent_tags = np.argsort(-has_tag.sum(0), kind="stable")[:MAX_MAP_COLORS][::-1]
        has_tag = has_tag[:, frequent_tags]
        codes = np.where(has_tag.any(1), frequent_tags[has_tag.argmax(1)], -1)
    labels = np.array([*column.vocabulary, ""], object)  # code -1 selects ""
    return column.name, pd.Series(labels[codes])


def plot_item_map(
    run: Run, item_embeddings: np.ndarray, item_names: pd.Series, category: str | None
) -> Figure:
    """Plot a t-SNE projection of the most popular items, colored by the column `category`.

    If the run has no category, the colors are k-means clusters named after their top item.
    """
    from sklearn.cluster import KMeans
    from sklearn.manifold import TSNE
    from sklearn.preprocessing import normalize

    items = np.argsort(-run.log.count_degrees(), kind="stable")[:MAX_MAP_ITEMS]
    names = item_names.take(items).reset_index(drop=True).str[:MAX_NAME_LENGTH]
    legend_title, labels = get_item_labels(run, category, items)
    embeddings = np.pad(item_embeddings[items], ((0, 0), (0, 1)))  # t-SNE needs two dimensions
    if not legend_title:
        k_means = KMeans(min(MAX_MAP_COLORS, len(items)), n_init=10, random_state=0)
        labels = names.groupby(k_means.fit_predict(normalize(embeddings))).transform("first")
        legend_title = "items near"
    tsne = TSNE(metric="cosine", perplexity=min(30, len(items) / 3), max_iter=500, random_state=0)
    points = tsne.fit_transform(embeddings)

    figure = Figure(figsize=(10, 7))
    axes = figure.subplots()
    _annotate_popular_items(axes, points, names)
    colored_labels = list(labels[labels != ""].value_counts().index[:MAX_MAP_COLORS])
    axes.plot(*points[~labels.isin(colored_labels)].T, ".", color="lightgray")
    handles = [axes.plot(*points[labels == label].T, ".")[0] for label in colored_labels]
    legend_labels = [label[:MAX_NAME_LENGTH] for label in colored_labels]
    axes.legend(handles, legend_labels, title=legend_title, markerscale=2, **LEGEND_ON_RIGHT)
    axes.set_title(f"The embeddings of the {len(items):,} most popular items (t-SNE)")
    axes.set_axis_off()
    return figure


def _annotate_popular_items(axes: Axes, points: np.ndarray, names: pd.Series) -> None:
    """Write `names`, which are in order of popularity, skipping those that would overlap."""
    min_distances = np.ptp(points, axis=0) * NAME_SPACING
    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    has_space = np.ones(len(points), bool)
    while has_space.any() and len(axes.texts) < MAX_MAP_NAMES:
        index = has_space.argmax()
        axes.annotate(names[index], points[index], ha="center", size=7, bbox=box)
        has_space &= (np.abs(points - points[index]) > min_distances).any(1)


def plot_neighborhood(run: Run, item_names: pd.Series, item: int) -> Figure:
    """Plot the stored neighbors of `item` in a circle, with their normalized visit counts."""
    neighbors = run.neighborhoods.neighbors[item].numpy()
    visit_counts = run.neighborhoods.weights[item].numpy()
    columns = np.flatnonzero(visit_counts)[:MAX_PLOTTED_NEIGHBORS]
    figure = Figure(figsize=(8, 6))
    axes = figure.subplots()

    def draw_box(x: float, y: float, text: str, face_color: str, edge_color: str) -> None:
        box = {"boxstyle": "round", "facecolor": face_color, "edgecolor": edge_color}
        text = textwrap.fill(text, 20, max_lines=3)
        axes.text(x, y, text, ha="center", va="center", size=9, bbox=box)

    angles = np.linspace(0, 2 * np.pi, len(columns), endpoint=False)
    for x, y, column in zip(np.sin(angles), np.cos(angles), columns, strict=True):
        line_width = 10 * visit_counts[column] / visit_counts.max()
        axes.plot([0, x], [0, y], color="C0", alpha=0.5, linewidth=line_width)
        weight = visit_counts[column] / visit_counts.sum()
        draw_box(0.55 * x, 0.55 * y, f"{weight:.2f}", "white", "none")
        draw_box(x, y, item_names[neighbors[column]], "white", "gray")
    draw_box(0, 0, item_names[item], "gold", "gray")
    axes.set(xlim=(-1.25, 1.25), ylim=(-1.15, 1.15))
    axes.set_title("An item's neighbors, with their fractions of the visit count")
    axes.set_axis_off()
    return figure
