"""Constraints as text, such as "damage<=3", for configs and the command line."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rescrl_jax.io.numbers import parse_number
from rescrl_jax.io.sheet import column_key
from rescrl_jax.model import checks
from rescrl_jax.model.constraints import Constraint, at_least, at_most

_LIMIT = re.compile(r"\s*([^<>≤≥]+?)\s*(<=|>=|≤|≥)\s*(\S.*?)\s*")
_ONE_NUMBER = re.compile(r"\D*(\d+,\d+|\d{1,3}(,\d{3})+(\.\d*)?)\D*")


class Limits(NamedTuple):
    constraints: dict[str, Constraint]  # whose signals are the columns' names
    thresholds: dict[str, list[float]]  # of those that were given several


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
    scales = scales or {}
    whole = [text for text in (*hard, *per_step) if _LIMIT.fullmatch(text)]
    found: dict[tuple[str, bool], list[float]] = {}
    spelling: dict[str, str] = {}
    for text in (*texts, *whole):
        column, most, values = _parse(text)
        known = found.setdefault((spelling.setdefault(column_key(column), column), most), [])
        known += [value for value in dict.fromkeys(values) if value not in known]

    def name_of(column: str, most: bool) -> str:
        return f"{column}.{'max' if most else 'min'}" if (column, not most) in found else column

    def meant(text: str, what: str) -> list[tuple[str, bool]]:
        if _LIMIT.fullmatch(text):
            column, most, _ = _parse(text)
            return [(spelling[column_key(column)], most)]
        matches = [at for at in found if column_key(text) in map(column_key, (at[0], name_of(*at)))]
        if not matches:
            raise checks.unknown(f"constraint for {what}:", text, [name_of(*at) for at in found])
        return matches

    held = {at for text in hard for at in meant(text, "hard")}
    rates = {at for text in per_step for at in meant(text, "per_step")}
    units = {at: scale for text, scale in scales.items() for at in meant(text, "scale")}
    constraints = {
        name_of(*at): (at_most if at[1] else at_least)(
            at[0],
            values[0],
            hard=at in held,
            per_step=at in rates,
            scale=units.get(at, "threshold" if relative else 1.0),
        )
        for at, values in found.items()
    }
    return Limits(constraints, {name_of(*at): v for at, v in found.items() if len(v) > 1})


def _parse(text: str) -> tuple[str, bool, list[float]]:
    parts = _LIMIT.fullmatch(text)
    if not parts:
        raise ValueError(
            f"the constraint {text!r} must look like 'damage<=3' or 'coverage>=7'. In a shell, "
            "put quotes around it."
        )
    return parts[1], parts[2] in ("<=", "≤"), parse_numbers(parts[3], f"the constraint {text!r}")
