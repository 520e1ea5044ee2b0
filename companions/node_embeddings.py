"""Store, search and evaluate node embeddings."""

from pathlib import Path
from urllib.parse import quote

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import normalized_mutual_info_score
from sklearn.model_selection import ShuffleSplit, cross_validate
from sklearn.preprocessing import normalize

from pinsage.system.console import InputError
from pinsage.system.storage import wrap_content_errors, write_atomically


def format_vec_file_name(node_type: str) -> str:
    """Return the name of the word2vec text file of `node_type`."""
    return f"{Path(node_type).name}.vec"  # a type read from a file must not select a directory


def save_embeddings(directory: Path, nodes: pd.DataFrame, embeddings: np.ndarray) -> None:
    """Write nodes.parquet, and a word2vec text file for each type, since types can share ids.

    Args:
        nodes: The columns `type`, `id`, `name` and `visits`, with a row for each embedding.
    """
    embedding_dims = embeddings.shape[1]
    line_format = "%s" + " %.5f" * embedding_dims + "\n"
    for node_type, table in nodes.reset_index(drop=True).groupby("type"):
        tokens = table["id"].str.replace(r"\s", "_", regex=True)  # a space would end the token
        if tokens.duplicated().any():
            tokens = table["id"].map(quote)
        with (
            write_atomically(directory / format_vec_file_name(node_type)) as temporary_path,
            temporary_path.open("w", encoding="utf-8") as file,
        ):
            file.write(f"{len(table)} {embedding_dims}\n")
            for token, embedding in zip(tokens, embeddings[table.index], strict=True):
                file.write(line_format % (token, *embedding.tolist()))
    with write_atomically(directory / "nodes.parquet") as temporary_path:
        nodes.assign(vector=list(embeddings)).to_parquet(temporary_path, index=False)


def load_embeddings(directory: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """Read the `nodes` and `embeddings` that `save_embeddings` wrote."""
    path = directory / "nodes.parquet"
    with wrap_content_errors(path):
        nodes = pd.read_parquet(path)
        embeddings = np.stack(nodes.pop("vector").to_list())
    return nodes, embeddings


def find_node(nodes: pd.DataFrame, query: str) -> int:
    """Return the row of the most visited node whose name, id or `type:id` matches `query`.

    An exact name is preferred to an id, and an id to a part of a name.
    """
    names = nodes["name"].str.lower().str.replace(" ", "")
    query_name = query.lower().replace(" ", "")
    matches_name = (names == query_name) & (nodes["name"] != nodes["id"])
    matches_id = (nodes["id"] == query) | (nodes["type"] + ":" + nodes["id"] == query)
    if matches_id.sum() > 1 and not matches_name.any():
        alternatives = " or ".join(nodes["type"][matches_id] + ":" + query)
        raise InputError(f"several node types have the id {query!r}; use {alternatives}")
    contains_name = names.str.contains(query_name, regex=False)
    for matches in (matches_name, matches_id, names == query_name, contains_name):
        if matches.any():
            return int((nodes["visits"] * matches).to_numpy().argmax())
    raise InputError(f"no node that the walks visited has a name or id like {query!r}")


def find_nearest_nodes(
    nodes: pd.DataFrame, embeddings: np.ndarray, query: str, k: int = 10
) -> pd.DataFrame:
    """Return the node that matches `query` and its `k` nearest of the same type, by cosine."""
    node = find_node(nodes, query)
    is_same_type = (nodes["type"] == nodes["type"].iloc[node]).to_numpy()
    cosines = normalize(embeddings[is_same_type]) @ normalize(embeddings[node, None])[0]
    candidates = nodes[is_same_type].assign(cosine=cosines)
    return candidates.nlargest(k + 1, "cosine")[["type", "id", "name", "cosine"]]


def evaluate_embeddings(embeddings: np.ndarray, labels: np.ndarray, seed: int) -> dict[str, float]:
    """Return the F1 of logistic regression over ten 80/20 splits, and the NMI of k-means."""
    embeddings = normalize(embeddings)
    classes, class_names = pd.factorize(labels)
    scores = cross_validate(
        LogisticRegression(max_iter=1000),
        embeddings,
        classes,
        cv=ShuffleSplit(10, train_size=0.8, random_state=seed),
        scoring=["f1_micro", "f1_macro"],
    )
    clusters = KMeans(len(class_names), n_init=10, random_state=seed).fit_predict(embeddings)
    return {
        "micro_f1": scores["test_f1_micro"].mean(),
        "macro_f1": scores["test_f1_macro"].mean(),
        "nmi": normalized_mutual_info_score(classes, clusters),
    }
