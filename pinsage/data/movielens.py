"""Download MovieLens-1M, validate ratings, and read the layouts of the other MovieLens sets.

process_movielens1m.py itself reads the `::` files of 1M and 10M.
"""

import tempfile
import zipfile
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from pinsage.data.interactions import parse_events
from pinsage.data.schema import ColumnSchema
from pinsage.data.sessions import join_events
from pinsage.io.readers import read_fields, read_table
from pinsage.io.table import Table
from pinsage.system.console import InputError, logger
from pinsage.system.storage import wrap_read_errors, write_atomically

URL = "https://files.grouplens.org/datasets/movielens/ml-1m.zip"
MD5 = {
    "ratings.dat": "a89aa3591bc97d6d4e0c89459ff39362",
    "movies.dat": "ef9fd9ff8d1b33faf73e2122c371e910",
    "users.dat": "681c0711d0d4548cd3d4718a49c2dcd8",
}
LEGACY_ENCODING = "latin-1"  # of 100K and 1M; 10M and the later sets are in UTF-8
RATING_FIELDS = ["userId", "movieId", "rating", "timestamp"]
MOVIE_FIELDS = ["movieId", "title", "genres"]
USER_FIELDS = ["userId", "gender", "age", "occupation", "zip"]

_GENRES_100K = [
    *("Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary", "Drama"),
    *("Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller"),
    *("War", "Western"),
]
_MOVIE_FIELDS_100K = [
    "movieId",
    "title",
    "release",
    "video release",
    "url",
    "unknown",
    *_GENRES_100K,
]
_USER_FIELDS_100K = ["userId", "age", "gender", "occupation", "zip"]
_YEAR_SUFFIX_PATTERN = r"\s*\((\d{4})\)$"


def download_movielens(directory: Path) -> None:
    """Download MovieLens-1M into `directory`, unless the official files are there already."""
    import pooch

    logger.info(
        "MovieLens-1M is by GroupLens. Its license, in its README, allows research use with a "
        "citation,\nand neither redistribution nor commercial use without permission."
    )
    existing_names = [name for name in MD5 if (directory / name).exists()]
    for name in existing_names:
        if pooch.file_hash(directory / name, "md5") != MD5[name]:
            raise InputError(
                f"{directory / name}: differs from the official file; move it to download that file"
            )
    if len(existing_names) == len(MD5):
        return

    with tempfile.TemporaryDirectory() as temporary_directory:
        archive_path = Path(temporary_directory) / "ml-1m.zip"
        try:
            pooch.HTTPDownloader()(URL, archive_path, None)
        except OSError as error:
            raise InputError(
                f"the download failed ({type(error).__name__}); fetch {URL} by hand, "
                f"and extract its files into {directory}"
            ) from error
        with wrap_read_errors(archive_path), zipfile.ZipFile(archive_path) as archive:
            members = {f"ml-1m/{name}" for name in [*MD5, "README"]}
            archive.extractall(temporary_directory, members.intersection(archive.namelist()))

        extracted_directory = Path(temporary_directory) / "ml-1m"
        for name, md5 in MD5.items():
            path = extracted_directory / name
            if not path.exists() or pooch.file_hash(path, "md5") != md5:
                raise InputError(f"{URL}: {name} does not have the expected md5, {md5}")
        for path in extracted_directory.iterdir():
            with write_atomically(directory / path.name) as temporary_path:
                temporary_path.write_bytes(path.read_bytes())


def read_other_layout(directory: Path, encoding: str) -> tuple[Table | None, Table, Table]:
    """Return the users, if the set has them, the movies and the ratings of 100K or a CSV set."""
    if (directory / "ratings.csv").exists():
        movies = read_table(directory / "movies.csv", MOVIE_FIELDS, encoding=encoding)
        return None, movies, read_table(directory / "ratings.csv", RATING_FIELDS, encoding=encoding)
    if not (directory / "u.data").exists():
        raise InputError(
            f"{directory}: has no ratings.dat, ratings.csv or u.data; "
            "--download fetches MovieLens-1M"
        )
    encoding = encoding or LEGACY_ENCODING
    users = read_fields(directory / "u.user", _USER_FIELDS_100K, "|", encoding)
    movies = read_fields(directory / "u.item", _MOVIE_FIELDS_100K, "|", encoding)
    ratings = read_fields(directory / "u.data", RATING_FIELDS, "\t", encoding)
    check_last_timestamp(ratings)

    genre_flags = np.column_stack([movies.get_numbers(genre) for genre in _GENRES_100K]) > 0
    genres = ["|".join(compress(_GENRES_100K, flags)) for flags in genre_flags]
    return users, replace(movies, cells=movies.cells.append_column("genres", [genres])), ratings


def read_test_ratings(path: Path, encoding: str) -> Table:
    """Read a file in the layout of any set's ratings, or a table of `userId` and `movieId`."""
    with path.open("rb") as file:
        prefix = file.read(200).lstrip(b"\xef\xbb\xbf\r\n ")
    has_header = path.suffix.lower() != ".dat" and not prefix[:1].isdigit()
    if has_header:
        return read_table(path, ["userId", "movieId"], all_columns=True, encoding=encoding)
    ratings = read_fields(path, RATING_FIELDS, "\t" if b"\t" in prefix else "::", encoding)
    check_last_timestamp(ratings)
    return ratings


def check_last_timestamp(ratings: Table) -> None:
    """Reject a ratings file that was truncated inside its last field."""
    lengths = ratings.get_text("timestamp").str.len().to_numpy()
    is_shortest = len(lengths) > 1 and (lengths[-1] < lengths[:-1]).all()
    if is_shortest and not Path(ratings.source).read_bytes().endswith(b"\n"):
        cause = "is shorter than all other timestamps; the file is truncated"
        ratings.raise_for_invalid_rows("timestamp", lengths == lengths[-1], cause)


def parse_ratings(ratings: Table, users: Table | None, movies: Table) -> pd.DataFrame:
    """Return the events `user`, `item`, `rating` and any `timestamp`, in file order.

    Raises:
        InputError: if an id is missing, is not in `users` or `movies`, or is listed there twice.
    """
    schema = ColumnSchema("userId", "movieId", ratings.find_column("timestamp"))
    parsed, valid_rows = parse_events(ratings, schema)
    lacks_id = ~np.isin(ratings.row_numbers, valid_rows.row_numbers)
    ratings.raise_for_invalid_rows("userId", lacks_id, "is in a row that lacks a user or a movie")
    events = parsed.events
    if events.empty:
        raise InputError(f"{ratings.source}: has no ratings")

    for table, key, role in ((users, "userId", "user"), (movies, "movieId", "item")):
        if table is not None:
            ids = table.get_ids(key)
            table.raise_for_invalid_rows(key, ids.duplicated(), "is listed twice")
            cause = f"is not in {table.source}; that file may be truncated"
            valid_rows.raise_for_invalid_rows(key, ~events[role].isin(ids), cause)
    values = valid_rows.get_numbers("rating") if ratings.has_column("rating") else np.nan
    return join_events([events.assign(rating=values)])


def split_titles(titles: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Split `Toy Story (1995)` into the title and the year, which is empty if there is none."""
    years = titles.str.extract(_YEAR_SUFFIX_PATTERN)[0].fillna("")
    return titles.str.replace(_YEAR_SUFFIX_PATTERN, "", regex=True), years
