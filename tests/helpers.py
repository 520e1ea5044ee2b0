"""Generated data and helper functions that tests in several directories share."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import process_interactions
from pinsage.data.dataset import load_dataset
from pinsage.data.histories import Histories, Log
from pinsage.data.protocol import SplitConfig
from pinsage.system.storage import load_json, load_tensors
from pinsage.training.checkpoint import Checkpoint

ROOT = Path(__file__).resolve().parent.parent
SMALL_CONFIG = {
    "hidden_dims": 32,
    "batch_size": 256,
    "num_epochs": 2,
    "batches_per_epoch": 10,
    "num_random_walks": 30,
}
# These batches are too small for full-batch mode.
MINI_BATCH_CONFIG = SMALL_CONFIG | {"batch_size": 4, "history_length": 4, "num_negatives": 6}
SECONDS_PER_DAY = 86_400
START_TIMESTAMP = 1_600_000_000
CATEGORY_SIZE = 20


def call_script(module, *arguments):
    """Call the `main` of the script `module` in this process."""
    module.main([str(argument) for argument in arguments])


def get_error_message(module, *arguments):
    """Call a script that must fail, and return its one-line error message."""
    with pytest.raises(SystemExit) as exit_info:
        call_script(module, *arguments)
    message = exit_info.value.code
    assert message.startswith("error: ")
    assert "\n" not in message
    return message


def run_python(*arguments, **options):
    """Run Python in a subprocess that must succeed, and return its standard output."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT} | options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def interrupt_after(checkpoints):
    """Interrupt the training in this block just after it has saved `checkpoints` checkpoints."""
    save = Checkpoint.save
    save_count = 0

    def save_and_count(checkpoint):
        nonlocal save_count
        save(checkpoint)
        save_count += 1
        if save_count == checkpoints:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", save_and_count)
        yield


def preprocess_log(directory, log, *flags):
    """Preprocess and load `log`, a CSV text or a DataFrame with the columns `user` and `item`."""
    directory.mkdir(exist_ok=True)
    path = directory / "log.csv"
    path.write_text(log if isinstance(log, str) else log.to_csv(index=False))
    call_script(process_interactions, path, directory, "--user", "user", "--item", "item", *flags)
    return load_dataset(directory)


def generate_shop_log(num_users=200, num_items=120, seed=0):
    """Generate a shop's orders on whole days, with weights and titles.

    A user mostly buys from one category of `CATEGORY_SIZE` items, and often repeats purchases.
    """
    rng = np.random.default_rng(seed)
    rows = []
    for user in range(num_users):
        category = user % (num_items // CATEGORY_SIZE)
        preferred_items = category * CATEGORY_SIZE + rng.permutation(CATEGORY_SIZE)
        for day in rng.choice(100, rng.integers(3, 7), replace=False):
            ranks = (CATEGORY_SIZE * rng.random(4) ** 2).astype(int)
            for item in {*preferred_items[ranks], rng.integers(num_items)}:
                title = f"aisle{item // CATEGORY_SIZE} n{item}"
                rows.append(
                    (user, item, START_TIMESTAMP + day * SECONDS_PER_DAY, rng.integers(1, 5), title)
                )
    return pd.DataFrame(rows, columns=["user", "item", "time", "weight", "title"])


def get_item_sequences(dataset):
    """Return each user's external item ids in time order, including the held-out ones."""
    item_indices = get_item_lists(dataset.log.histories)
    return {
        user_id: list(dataset.items.ids[indices])
        for user_id, indices in zip(dataset.users.ids, item_indices, strict=True)
    }


def get_dataset_contents(dataset):
    """Return all that training reads from `dataset`, in a form that `==` compares."""
    items = dataset.items
    values = {
        name: pd.Series(array.ravel()).astype(str).tolist() for name, array in items.values.items()
    }
    return get_item_sequences(dataset), dataset.checksum, items.columns, items.titles, str(values)


def read_dataset_bytes(directory):
    """Return the content of the two files of the dataset in `directory`."""
    return [(directory / name).read_bytes() for name in ("train_g.bin", "data.pkl")]


def build_training_log(histories, num_items=None, weights=None):
    """Build a `Log` with no held-out events from a list of items, and of weights, for each user."""
    num_users = len(histories)
    users = np.repeat(np.arange(num_users), [len(items) for items in histories])
    items = np.concatenate(histories)
    ratings = np.concatenate(weights) if weights else np.full(len(items), np.nan)
    events = Histories.from_events(num_users, users, items, np.arange(len(items)), ratings)
    zeros = np.zeros(num_users, int)
    num_items = num_items or int(items.max()) + 1
    return Log(events, zeros, zeros.copy(), num_items, weighted=bool(weights))


def build_session_log(*histories, split="last-visit"):
    """Build a `Log` from a list of sessions for each user. Session n is a list of items at time n."""
    timed_events = [
        [(item, time) for time, session in enumerate(sessions) for item in session]
        for sessions in histories
    ]
    events = build_timed_histories(*timed_events)
    zeros = np.zeros(len(histories), int)
    num_items = int(events.items.max()) + 1
    return Log(events, zeros, zeros.copy(), num_items, False, SplitConfig(split, row_order=False))


def build_timed_histories(*histories):
    """Build `Histories` from a list of `(item, time)` for each user."""
    rows = [(user, item, time) for user, events in enumerate(histories) for item, time in events]
    users, items, times = np.array(rows).T
    ratings = np.full(len(items), np.nan)
    return Histories.from_events(len(histories), users.astype(int), items, times, ratings)


def get_item_lists(histories):
    """Return the items of each of `histories` as a list."""
    ranges = zip(histories.starts, histories.ends, strict=True)
    return [histories.items[start:end].tolist() for start, end in ranges]


def load_metrics(run_directory):
    """Load the metrics.json of `run_directory`."""
    return load_json(run_directory / "metrics.json")


def have_same_weights(first_directory, second_directory):
    """Return whether two runs have identical weights."""
    first = load_tensors(first_directory / "weights.pt")
    second = load_tensors(second_directory / "weights.pt")
    if first.keys() != second.keys():
        return False
    return all(torch.equal(first[name], second[name]) for name in first)
