"""Event types, such as view, cart and buy: which are predicted, and what each one weighs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pinsage.data.columns import normalize_text
from pinsage.data.interactions import ParsedInteractions
from pinsage.data.sessions import get_codes, join_events
from pinsage.system.console import InputError, format_preview, logger

MAX_EVENT_TYPES = np.iinfo(np.int8).max


@dataclass(frozen=True)
class EventTypes:
    """The event types of a log. All fields are empty if it has none."""

    names: tuple[str, ...] = ()  # sorted; an event stores its type as an index into these
    targets: tuple[str, ...] = ()  # the types that are predicted and count as seen
    weights: tuple[float, ...] = ()  # one for each name, or empty

    @classmethod
    def from_flags(
        cls,
        events: pd.DataFrame,
        target_events: str | Sequence[str],
        event_weights: str | Mapping[str, float],
    ) -> "EventTypes":
        """Check `--target-events` and `--event-weights` against the types in `events`."""
        if "event_type" not in events:
            return cls()
        counts = events["event_type"].value_counts().sort_index(key=lambda names: names.astype(str))
        counts = counts[counts > 0]
        names = tuple(map(str, counts.index))
        if len(names) > MAX_EVENT_TYPES:
            raise InputError(
                f"--event-type must name a column with at most {MAX_EVENT_TYPES} distinct values, "
                f"got {len(names):,}: {format_preview(names)}"
            )
        available = f"the log's event types are {format_preview(names, 20)}"
        targets = tuple(
            dict.fromkeys(_match_name(name, names) for name in _split_names(target_events))
        )
        if not targets:
            raise InputError(f"--event-type requires --target-events; {available}")
        weights = _parse_weights(event_weights, names)
        for flag, requested in {"--target-events": targets, "--event-weights": weights}.items():
            if unknown := [name for name in requested if name not in names]:
                raise InputError(f"{flag}: no event has the type {unknown[0]!r}; {available}")
        if invalid := [name for name in targets if weights.get(name, 1) < 0]:
            raise InputError(
                f"--event-weights: the target type {invalid[0]!r} has a negative weight"
            )

        summary = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        logger.info(f"event types: {summary}; targets: {', '.join(targets)}")
        type_weights = tuple(weights.get(name, 1.0) for name in names) if weights else ()
        return cls(names, targets, type_weights)

    def to_state(self) -> dict[str, Any]:
        """Return the entries of `data.pkl` that `Log.with_metadata` reads."""
        return {
            "event-types": self.names,
            "target-events": self.targets,
            "event-weights": self.weights,
        }

    def get_target_mask(self, types: np.ndarray) -> np.ndarray:
        """Return whether each of the type indices `types` is a target type."""
        return np.isin(self.names, self.targets)[types]

    def encode(self, parsed: ParsedInteractions, source: str) -> ParsedInteractions:
        """Replace the type names in `parsed.events` by indices, and add the column `is_target`.

        Weights are multiplied by their type's, and the events of a type with a negative weight
        move to `negative_events`. Without a type column, every event has the first target type.
        """
        if not self.names:
            return parsed
        events = parsed.events
        if "event_type" in events:
            column = events["event_type"].astype("category")
            names = [_match_name(name, self.names) for name in column.cat.categories]
            types = pd.Index(self.names).get_indexer(names).astype(np.int8)[get_codes(column)]
        else:
            types = np.full(len(events), self.names.index(self.targets[0]), np.int8)
        if (types < 0).any():
            unknown = format_preview(events["event_type"][types < 0].unique())
            raise InputError(
                f"{source}: has the unknown event types {unknown}; "
                f"expected {format_preview(self.names, 20)}"
            )
        events = events.assign(event_type=types, is_target=self.get_target_mask(types))
        if not self.weights:
            return replace(parsed, events=events)
        type_weights = np.array(self.weights)[types]
        events["weight"] = events.get("weight", 1.0) * type_weights
        return _move_to_negatives(replace(parsed, events=events), type_weights < 0)


def _move_to_negatives(parsed: ParsedInteractions, is_negative: np.ndarray) -> ParsedInteractions:
    if not is_negative.any():
        return parsed
    moved = parsed.events[is_negative].assign(position=np.flatnonzero(is_negative))
    columns = moved.columns.intersection(["user", "item", "timestamp", "position"])
    negatives = join_events([moved[columns], parsed.negative_events.reindex(columns=columns)])
    kept_counts = np.append(0, np.cumsum(~is_negative))
    negatives["position"] = kept_counts[negatives["position"]]
    events = parsed.events[~is_negative].reset_index(drop=True)
    for name in ("user", "item"):
        events[name] = events[name].cat.remove_unused_categories()
    return replace(parsed, events=events, negative_events=negatives)


def _match_name(name: str, names: Sequence[str]) -> str:
    """Return the one of `names` that equals `name` in any letter case, or else `name` itself."""
    names_by_key = {normalize_text(known_name): known_name for known_name in names}
    return names_by_key.get(normalize_text(name), name)


def _split_names(names: str | Sequence[str]) -> tuple[str, ...]:
    """Parse names that are separated by commas, given as a list, or both."""
    text = ",".join(map(str, np.atleast_1d(names)))
    return tuple(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


def _parse_weights(
    event_weights: str | Mapping[str, float], names: Sequence[str]
) -> dict[str, float]:
    """Parse `view=1,cart=3`, or check a dict of that content."""
    entries: list[tuple[object, Any]]
    if isinstance(event_weights, str):
        entries = [entry.rpartition("=")[::2] for entry in _split_names(event_weights)]
    else:
        entries = list(event_weights.items())
    weights = {
        _match_name(str(name).strip(), names): float(pd.to_numeric(value, "coerce"))
        for name, value in entries
    }
    if len(weights) < len(entries) or "" in weights or not np.isfinite([*weights.values()]).all():
        raise InputError(
            "--event-weights must give each type once, with a finite number, "
            f"such as view=1,cart=3,buy=5; got {event_weights!r}"
        )
    return weights
