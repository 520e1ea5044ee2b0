import argparse
import importlib
import sys

import numpy as np
import pytest
import torch
from helpers import get_error_message

from pinsage import command
from pinsage.system import capacity
from pinsage.system.console import (
    InputError,
    Parser,
    format_preview,
    handle_cli_errors,
    parse_cutoffs,
)
from pinsage.system.hardware import get_openmp_thread_count


@pytest.fixture
def parser():
    parser = Parser("test")
    parser.add_argument("--time")
    parser.add_argument("--history", nargs="+")
    parser.add_argument("--vectors", action="append")
    parser.add_argument("-k", type=parse_cutoffs)
    parser.add_mutually_exclusive_group().add_argument("--user")
    parser.add_argument_group("model").add_argument(
        "--blend", action=argparse.BooleanOptionalAction
    )
    return parser


@pytest.mark.parametrize(
    "arguments",
    [
        "--time a --time b",
        "--time=a --tim b",
        "--history a b --history c",
        "--user 1 --user 2",
        "--blend --no-blend",
    ],
)
def test_flag_repeated_with_another_value_is_rejected(parser, arguments):
    with pytest.raises(InputError, match="must be given only once"):
        parser.parse_args(arguments.split())


def test_repeats_that_drop_no_value_are_accepted(parser):
    parser.parse_args(["--time", "earlier call"])
    args = parser.parse_args(["--time", "a", "--time", "a", "--vectors", "x", "--vectors", "y"])
    assert args.time == "a"
    assert args.vectors == ["x", "y"]


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("process-movielens", "--test"),
        ("process-interactions", "--time"),
        ("train", "--run-dir"),
        ("recommend", "--user"),
        ("report", "--item"),
        ("embed", "--scheduler"),
        ("metapath2vec", "--metapath"),
        ("gcn", "--run-dir"),
    ],
)
def test_script_rejects_repeated_flag(name, flag):
    script = importlib.import_module(command.COMMANDS[name][0])
    message = get_error_message(script, flag, "a", flag, "b")
    assert f"{flag} must be given only once, got a and then b" in message


@pytest.mark.parametrize(
    ("text", "expected"), [("10", (10,)), ("20,10,50", (20, 10, 50)), ("5, 10,5", (5, 10))]
)
def test_cutoffs_keep_their_order(text, expected):
    assert parse_cutoffs(text) == expected


@pytest.mark.parametrize("text", ["", "0", "10,", "10,-1", "1.5", "ten"])
def test_invalid_cutoffs_are_rejected(parser, text):
    with pytest.raises(InputError, match="-k: must be an integer of at least 1"):
        parser.parse_args([f"-k={text}"])


def test_preview_is_truncated_only_beyond_limit():
    assert format_preview([1, 2], limit=2) == "'1', '2'"
    assert format_preview([1, 2, 3], limit=2) == "'1', '2', ..."


def test_memory_error_is_reported_in_one_line():
    with pytest.raises(SystemExit, match="^error: out of memory"):
        handle_cli_errors(lambda _: np.empty(2**60, np.uint8))([])


def test_container_memory_limit_rejects_larger_job(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("100000000\n")
    monkeypatch.setattr(capacity, "CGROUP_LIMIT_PATH", tmp_path / "memory.max")
    capacity.require_memory(1e8, "the job", "use less")
    with pytest.raises(InputError, match="the job needs at least 0.2 GB.* 0.1 GB; use less"):
        capacity.require_memory(2e8, "the job", "use less")


@pytest.mark.parametrize(("platform", "expected"), [("darwin", 1), ("linux", 8)])
def test_second_openmp_runtime_is_single_threaded_on_macos(monkeypatch, platform, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(sys, "platform", platform)
    assert get_openmp_thread_count() == expected


def test_unknown_command_lists_the_commands(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pinsage", "fit"])
    with pytest.raises(SystemExit, match="unknown command 'fit'; expected one of .*train"):
        command.main()
