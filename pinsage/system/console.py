"""What all scripts share: argument parsing, log output and one-line error messages."""

import argparse
import functools
import gc
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NoReturn

Arguments = Sequence[str] | None
logger = logging.getLogger("pinsage")  # the library logs here, and the scripts print the records

# A shell reports a process that was ended by a signal as 128 + the signal's number.
SIGINT_EXIT_CODE = 130
SIGPIPE_EXIT_CODE = 141


class InputError(ValueError):
    """An error that the user can fix. The message names the file or parameter, and the cause."""


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `InputError`, and rejects a flag repeated with another value.

    A flag that may be repeated must use `action="append"` or `action="extend"`.
    """

    def __init__(self, description: str | None) -> None:
        super().__init__(
            description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        self.register("action", None, _StoreOnceAction)
        self.register("action", "store", _StoreOnceAction)
        self.register("action", argparse.BooleanOptionalAction, _BooleanOnceAction)  # type: ignore[arg-type]
        self._given_values: dict[argparse.Action, object] = {}

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._given_values = {}
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")

    def record_value(self, action: argparse.Action, value: object) -> None:
        """Record `value` for `action`, and reject it if the flag already has another value."""
        previous = self._given_values.setdefault(action, value)
        if previous is not value and previous != value:
            flag = "/".join(action.option_strings)
            self.error(f"{flag} must be given only once, got {previous} and then {value}")


class _StoreOnceAction(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        parser.record_value(self, values)
        setattr(namespace, self.dest, values)


class _BooleanOnceAction(argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        parser.record_value(self, option_string)
        super().__call__(parser, namespace, values, option_string)


def parse_positive_int(text: str) -> int:
    """Parse an integer of at least 1, as an argparse `type`."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, got {text!r}")
    return int(text)


def parse_cutoffs(text: str) -> tuple[int, ...]:
    """Parse metric cutoffs such as `10,20,50`, as an argparse `type`.

    The order is kept, because the first cutoff selects the model. Duplicates are dropped.
    """
    try:
        cutoffs = [parse_positive_int(part.strip()) for part in text.split(",")]
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(
            f"must be an integer of at least 1, or several such as 10,20,50, got {text!r}"
        ) from None
    return tuple(dict.fromkeys(cutoffs))


def format_preview(values: Iterable[object], limit: int = 5) -> str:
    """Format the first `limit` of `values` for a message, with `...` if there are more."""
    texts = [repr(str(value)) for value in islice(values, limit + 1)]
    if len(texts) > limit:
        texts[limit] = "..."
    return ", ".join(texts)


class _PrintHandler(logging.Handler):
    """Writes to the current `sys.stdout`. Unlike `StreamHandler`, it propagates BrokenPipeError."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), flush=True)


_PRINT_HANDLER = _PrintHandler()


def print_log_messages() -> None:
    """Print the library's log messages, from level INFO up, to standard output."""
    logger.setLevel(logging.INFO)
    logger.addHandler(_PRINT_HANDLER)


def _format_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        message = f"out of memory ({str(error) or 'the input is too large for this machine'})"
    elif isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}"
    else:
        message = str(error)
    return "error: " + " ".join(message.splitlines())


def handle_cli_errors(main: Callable[[Arguments], None]) -> Callable[..., None]:
    """Make `main` print log messages, and exit with one line on an input, OS or memory error."""

    @functools.wraps(main)
    def run_main(argv: Arguments = None) -> None:
        if argv is None:  # run as a command, so the process is ours to configure
            gc.freeze()  # full collections would rescan the million objects that the imports made
            # The console's encoding may lack some characters of an item's title.
            sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        print_log_messages()
        try:
            main(argv)
        except BrokenPipeError:  # the reader, such as `head`, has exited
            sys.exit(SIGPIPE_EXIT_CODE)
        except (InputError, OSError, MemoryError) as error:
            sys.exit(_format_error(error))
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            sys.exit(SIGINT_EXIT_CODE)

    return run_main
