"""The flags that both companion scripts take."""

import argparse
from pathlib import Path

from pinsage.system.console import Parser

MAX_SEED = 2**31 - 1  # DGL's seed is a 32-bit integer


def parse_seed(text: str) -> int:
    """Parse a random seed, as an argparse `type`."""
    if not text.isdecimal() or int(text) > MAX_SEED:
        raise argparse.ArgumentTypeError(f"must be an integer from 0 to {MAX_SEED}, got {text!r}")
    return int(text)


def create_parser(description: str | None, runs_directory: Path) -> Parser:
    """Create a parser with `--run-dir`, whose default is in `runs_directory`, and the other flags."""
    parser = Parser(description)
    parser.add_argument(
        "--run-dir", type=Path, help=f"default: a new numbered directory in {runs_directory}"
    )
    parser.add_argument("--seed", type=parse_seed, default=0, help="default: 0")
    parser.add_argument("--device", default="cpu", help="cpu, or a GPU such as cuda:0")
    return parser
