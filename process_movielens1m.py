"""Convert MovieLens to a dataset directory: the training graph and the held-out ratings.

    python process_movielens1m.py ./ml-1m ./out

Reads MovieLens-1M (users.dat, movies.dat, ratings.dat), and also 100K, 10M and the later sets.
"""

from pathlib import Path

import pandas as pd
import torch

from builder import PandasGraphBuilder
from data_utils import build_train_graph, build_val_test_matrix, train_test_split_by_time
from pinsage.data.columns import Column
from pinsage.data.dataset import NodeTable, build_metadata, write_dataset
from pinsage.data.movielens import (
    LEGACY_ENCODING,
    MOVIE_FIELDS,
    RATING_FIELDS,
    USER_FIELDS,
    check_last_timestamp,
    download_movielens,
    parse_ratings,
    read_other_layout,
    read_test_ratings,
    split_titles,
)
from pinsage.data.schema import ColumnSchema
from pinsage.data.split_options import SplitOptions, add_split_flags
from pinsage.data.splits import preprocess_interactions, split_interactions
from pinsage.io.dates import AmbiguousDateError
from pinsage.io.files import add_encoding_flag
from pinsage.io.readers import read_fields
from pinsage.io.table import Table
from pinsage.system.console import Arguments, InputError, Parser, handle_cli_errors


def prepare(
    directory: Path, output_directory: Path, options: SplitOptions, encoding: str = ""
) -> None:
    """Read the set in `directory`, and write `train_g.bin` and `data.pkl`."""
    # Read the tables, and put each user's ratings in time order.
    user_table, movie_table, rating_table = read_tables(directory, encoding)
    ratings = parse_ratings(rating_table, user_table, movie_table)
    del rating_table  # the graph needs the memory
    test_ratings = None
    if options.test is not None:
        test_table = read_test_ratings(Path(options.test), encoding)
        test_ratings = parse_ratings(test_table, user_table, movie_table)
    ratings, split_config = preprocess_interactions(ratings, test_ratings, options)

    # Keep only the users and movies that have a rating.
    users = build_user_features(user_table, ratings["user"].cat.categories)
    movies = build_movie_features(movie_table, ratings["item"].cat.categories)

    # Build the graph, with an edge in each direction for every rating.
    builder = PandasGraphBuilder()
    builder.add_entities(pd.DataFrame({"user": users.ids}), "user", "user")
    builder.add_entities(pd.DataFrame({"item": movies.ids}), "item", "movie")
    builder.add_binary_relations(ratings, "user", "item", "watched")
    builder.add_binary_relations(ratings, "item", "user", "watched-by")
    g = builder.build()

    # Assign the node and edge features. A graph holds only tensors, so titles go into `dataset`.
    for name, codes in users.values.items():  # gender, age, occupation and zip
        g.nodes["user"].data[name] = torch.from_numpy(codes)
    g.nodes["movie"].data["year"] = torch.from_numpy(movies.values["year"])
    g.nodes["movie"].data["genre"] = torch.from_numpy(movies.values["genre"])
    for name in ("rating", "timestamp"):
        values = torch.tensor(ratings[name].to_numpy())
        g.edges["watched"].data[name] = values
        g.edges["watched-by"].data[name] = values

    # Leave-one-out: each user's last rating is the test, and the one before it is validation.
    # `split_interactions` replaces these indices if `options` selects another split.
    leave_one_out = train_test_split_by_time(ratings, "timestamp", "user")
    train_indices, val_indices, test_indices = split_interactions(
        ratings, split_config, leave_one_out
    )
    train_g = build_train_graph(g, train_indices, "user", "movie", "watched", "watched-by")
    val_matrix, test_matrix = build_val_test_matrix(
        g, val_indices, test_indices, "user", "movie", "watched"
    )

    # Save the DGL example's keys, and beside them the ids, vocabularies and held-out events.
    dataset = {
        "val-matrix": val_matrix,
        "test-matrix": test_matrix,
        "item-texts": {"title": movies.values["title"]},
        "item-images": None,
        "user-type": "user",
        "item-type": "movie",
        "user-to-item-type": "watched",
        "item-to-user-type": "watched-by",
        "timestamp-edge-column": "timestamp",
    }
    schema = ColumnSchema(
        "userId", "movieId", "timestamp", "rating", encoding=encoding, time_unit=1.0
    )
    metadata = build_metadata(g, val_indices, test_indices, users, movies, split_config, schema)
    write_dataset(output_directory, train_g, dataset | metadata)


def read_tables(directory: Path, encoding: str) -> tuple[Table | None, Table, Table]:
    """Return the users, the movies and the ratings. Only 100K and 1M have a table of users."""
    if not (directory / "ratings.dat").exists():
        return read_other_layout(directory, encoding)
    encoding = encoding or LEGACY_ENCODING

    users = None
    if (directory / "users.dat").exists():
        # userId::gender::age::occupation::zip
        users = read_fields(directory / "users.dat", USER_FIELDS, "::", encoding)
    # movieId::title (year)::genre|genre
    movies = read_fields(directory / "movies.dat", MOVIE_FIELDS, "::", encoding)
    # userId::movieId::rating::timestamp
    ratings = read_fields(directory / "ratings.dat", RATING_FIELDS, "::", encoding)
    check_last_timestamp(ratings)
    return users, movies, ratings


def build_movie_features(table: Table, rated_ids: pd.Index) -> NodeTable:
    """Encode the year as a category and the genres as a multi-hot matrix, and keep the title."""
    table = table.filter_rows(table.get_ids("movieId").isin(rated_ids).to_numpy())
    full_titles = table.get_text("title")
    titles, years = split_titles(full_titles)
    genres = table.get_text("genres").replace("(no genres listed)", "")

    year_column = Column.from_labels("year", years)
    genre_column = Column.from_tags("genre", genres)
    title_column = Column("title", "text")
    values = {
        "year": year_column.to_array(years),  # (num_movies,)
        "genre": genre_column.to_array(genres),  # (num_movies, num_genres)
        "title": title_column.to_array(titles),
    }
    columns = [year_column, genre_column, title_column]
    ids = pd.Index(table.get_ids("movieId"))
    return NodeTable("movie", ids, columns, values, full_titles.tolist())


def build_user_features(table: Table | None, rater_ids: pd.Index) -> NodeTable:
    """Encode gender, age, occupation and zip code as categories."""
    if table is None:
        return NodeTable("user", rater_ids)
    table = table.filter_rows(table.get_ids("userId").isin(rater_ids).to_numpy())
    columns = [Column.from_labels(name, table.get_text(name)) for name in USER_FIELDS[1:]]
    values = {column.name: column.to_array(table.get_text(column.name)) for column in columns}
    return NodeTable("user", pd.Index(table.get_ids("userId")), columns, values)


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    parser.add_argument("directory", type=Path, help="the directory with the MovieLens files")
    parser.add_argument("out_directory", type=Path, help="where to write train_g.bin and data.pkl")
    parser.add_argument(
        "--download", action="store_true", help="first download MovieLens-1M into the directory"
    )
    add_encoding_flag(parser)
    add_split_flags(parser)
    args = parser.parse_args(argv)

    default_split = None if args.test_from else "last-event"
    options = SplitOptions(
        args.split or default_split, args.test_from, args.test, args.visit_gap, args.keep_row_order
    )
    if args.download:
        download_movielens(args.directory)
    try:
        prepare(args.directory, args.out_directory, options, args.encoding)
    except AmbiguousDateError as error:  # this script has no --date-order
        raise InputError(f"{error.description}; write it as YYYY-MM-DD") from None


if __name__ == "__main__":
    main()
