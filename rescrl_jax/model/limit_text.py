"""Constraints as text, such as "damage<=3", for constructors, configs and the command line."""

import dataclasses
import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rescrl_jax.model import checks
from rescrl_jax.model.constraints import Constraint, at_least, at_most
from rescrl_jax.parsing import column_key, parse_number

_LIMIT = re.compile(r"\s*([^<>≤≥]+?)\s*(<=|>=|≤|≥)\s*(\S.*?)\s*")
_ONE_NUMBER = re.compile(r"\D*(\d+,\d+|\d{1,3}(,\d{3})+(\.\d*)?)\D*")


class Limits(NamedTuple):
    constraints: dict[str, Constraint]  # whose signals are the columns' names
    thresholds: dict[str, list[float]]  # of those that were given several
    hard: Sequence[str]
    per_step: Sequence[str]
    scales: Mapping[str, Any]
    relative: bool

    def joined(self, saved: Mapping[str, Constraint]) -> dict[str, Constraint]:
        """A file's own constraints and these, with the options applied to both."""
        known = {**saved, **self.constraints}
        changes: dict[str, dict[str, Any]] = {
            name: {"scale": "threshold"} if self.relative else {} for name in known
        }
        options = {
            "hard": dict.fromkeys(self.hard, True),
            "per_step": dict.fromkeys(self.per_step, True),
            "scale": self.scales,
        }
        for option, values in options.items():
            for text, value in values.items():
                for name in _meant(text, known, option):
                    changes[name][option] = value
                    if option == "scale" and changes[name].get("hard", known[name].hard):
                        message = f"the scale of {name!r} has no effect: that constraint is hard"
                        warnings.warn(message, stacklevel=2)
        return {name: dataclasses.replace(known[name], **changes[name]) for name in known}


def parse_numbers(text: str, what: str) -> list[float]:
    """One number, or several with commas or spaces between them."""
    if _ONE_NUMBER.fullmatch(text):
        raise ValueError(
            f"{what}: {text!r} could be one number or a list. Write a number with a decimal point "
            "and no commas, or a list with a space after each comma."
        )
    parts = re.split(r"\s*,\s*", text.strip())
    values = [parse_number(part, ".") for part in parts]
    for part, value in zip(parts, values, strict=True):
        if not math.isfinite(value):
            raise ValueError(f"{what}: {part!r} is not a finite number")
    return values


def parse_limits(
    texts: Sequence[str],
    hard: Sequence[str] = (),
    per_step: Sequence[str] = (),
    scales: Mapping[str, Any] | None = None,
    relative: bool = False,
) -> Limits:
    """`hard` and `per_step` hold constraints' names, or whole constraints.

    A constraint is named after its column. Two on one column are NAME.min and NAME.max.
    """
    stated_in_options = [text for text in (*hard, *per_step) if _LIMIT.fullmatch(text)]
    found: dict[tuple[str, bool], list[float]] = {}  # the thresholds, by (column, is_upper)
    spellings: dict[str, str] = {}  # a column keeps the first of its spellings
    for text in (*texts, *stated_in_options):
        column, is_upper, values = _parse(text)
        column = spellings.setdefault(column_key(column), column)
        known = found.setdefault((column, is_upper), [])
        known += [value for value in dict.fromkeys(values) if value not in known]

    def name_of(column: str, is_upper: bool) -> str:
        is_two_sided = (column, not is_upper) in found
        return f"{column}.{'max' if is_upper else 'min'}" if is_two_sided else column

    constraints = {
        name_of(column, is_upper): (at_most if is_upper else at_least)(column, values[0])
        for (column, is_upper), values in found.items()
    }
    several = {name_of(*key): values for key, values in found.items() if len(values) > 1}
    return Limits(constraints, several, hard, per_step, scales or {}, relative)


def _meant(text: str, known: Mapping[str, Constraint], option: str) -> list[str]:
    """The names of the constraints that a name, a column or a constraint's text refers to."""
    if text in known:
        return [text]
    column, signs = text, {1, -1}
    if _LIMIT.fullmatch(text):
        column, is_upper, _ = _parse(text)
        signs = {-1 if is_upper else 1}
    matches = [
        name
        for name, constraint in known.items()
        if constraint.sign in signs
        and column_key(column) in map(column_key, (name, re.sub(r"\.(min|max)$", "", name)))
    ]
    if not matches:
        raise checks.unknown(f"constraint for {option}:", text, known)
    return matches


def _parse(text: str) -> tuple[str, bool, list[float]]:
    """The column, whether the bound is an upper one, and the thresholds."""
    parts = _LIMIT.fullmatch(text)
    if not parts:
        raise ValueError(
            f"the constraint {text!r} must look like 'damage<=3' or 'coverage>=7'. In a shell, "
            "put quotes around it."
        )
    return parts[1], parts[2] in ("<=", "≤"), parse_numbers(parts[3], f"the constraint {text!r}")


def read_constraints(
    given: Mapping[str, Constraint] | Iterable[str] | None,
) -> Mapping[str, Constraint]:
    """Parse texts such as "damage<=3". A mapping of named constraints is returned unchanged."""
    if isinstance(given, Mapping):
        return given
    texts = [] if given is None else [given] if isinstance(given, str) else given
    limits = parse_limits([str(text) for text in texts])
    if limits.thresholds:
        name = next(iter(limits.thresholds))
        raise ValueError(f"{name!r} has several thresholds: sweep over 'threshold.{name}'")
    return limits.constraints
