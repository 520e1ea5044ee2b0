"""Generated interaction logs with a cluster structure, for the demo, tests and benchmarks.

    python -m benchmarks.generate DIRECTORY    writes a small one in MovieLens-1M's format

Item i belongs to cluster i // group_size. A user mostly stays within one cluster, and occasionally
jumps to another. The popularity of the clusters, and of the items within each, follows a power law.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from pinsage.system.console import Arguments, Parser, handle_cli_errors

GROUP_SIZE = 50
JUMP_PROBABILITY = 0.08
POPULARITY_EXPONENT = 1.7
START_TIMESTAMP = 1_000_000_000
SERIES_LENGTH = 25  # the cluster size of the generated movies
GENRES = ["Action", "Comedy", "Drama", "Horror", "Musical", "Romance", "Sci-Fi", "Western"]


def generate_interactions(
    num_events: int, num_items: int, group_size: int = GROUP_SIZE, history: int = 20, seed: int = 0
) -> pd.DataFrame:
    """Generate the columns `user`, `item` and `time`, sorted by time. A pair may repeat.

    Args:
        group_size: The number of items in a cluster.
        history: The mean number of events per user.
    """
    rng = np.random.default_rng(seed)

    def sample_power_law(value_count: int, sample_count: int) -> np.ndarray:
        return (value_count * rng.random(sample_count) ** POPULARITY_EXPONENT).astype(np.int64)

    is_new_user = rng.random(num_events) < 1 / history
    users = is_new_user.cumsum()
    is_jump = rng.random(num_events) < JUMP_PROBABILITY
    segments = (is_new_user | is_jump).cumsum()  # a segment's events share one cluster
    segment_clusters = sample_power_law(num_items // group_size, segments[-1] + 1)
    items = segment_clusters[segments] * group_size + sample_power_law(group_size, num_events)
    user_offsets = rng.integers(10**8, size=users[-1] + 1)
    times = START_TIMESTAMP + user_offsets[users] + np.arange(num_events) * 7
    events = pd.DataFrame({"user": users, "item": items, "time": times})
    return events.sort_values("time", ignore_index=True)


def _format_user(user: int) -> str:
    gender = "FM"[user % 2]
    return f"{user + 1}::{gender}::25::{user % 21}::{10000 + user % 50}"


def _format_movie(item: int) -> str:
    series, episode = divmod(item, SERIES_LENGTH)
    title = f"Saga{series} Épisode {episode + 1} ({1970 + episode})"
    return f"{item + 1}::{title}::{GENRES[series % len(GENRES)]}"


def write_movielens(
    directory: Path, num_events: int = 20_000, num_items: int = 400, seed: int = 0
) -> None:
    """Write MovieLens-1M's three files. A cluster is a series with its own title word and genre."""
    events = generate_interactions(num_events, num_items, SERIES_LENGTH, history=30, seed=seed)
    events = events.drop_duplicates(["user", "item"])
    rng = np.random.default_rng(seed)
    lines_by_name = {
        "users.dat": [_format_user(user) for user in range(events["user"].max() + 1)],
        "movies.dat": [_format_movie(item) for item in range(num_items)],
        "ratings.dat": [
            f"{user + 1}::{item + 1}::{rng.integers(1, 6)}::{time}"
            for user, item, time in events.to_numpy()
        ],
    }
    directory.mkdir(parents=True, exist_ok=True)
    for name, lines in lines_by_name.items():
        (directory / name).write_text("\n".join(lines) + "\n", encoding="latin-1")


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    parser.add_argument("directory", type=Path, help="a directory with no .dat files")
    directory = parser.parse_args(argv).directory
    if existing_path := next(directory.glob("*.dat"), None):
        parser.error(f"{existing_path} exists; choose a directory with no .dat files")
    write_movielens(directory)
    print(f"wrote generated data, not real MovieLens, to {directory}")


if __name__ == "__main__":
    main()
