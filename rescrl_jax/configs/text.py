"""A config's TOML, and `--set` overrides of it."""

import contextlib
import dataclasses
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rescrl_jax.algorithms import registry
from rescrl_jax.io.text import read_text
from rescrl_jax.model import checks

_LARGEST_FILE = 10**7  # bytes


def read_settings(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"it is larger than {_LARGEST_FILE // 10**6} MB, the limit for a config")
    settings = tomllib.loads(read_text(path))
    if isinstance(settings.get("over"), dict):
        settings["over"] = _flat(settings["over"])
    _rename_old_keys(settings)
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (key and equals):
            raise ValueError(f"--set {override!r} must look like key=value, as in over.alpha=[1]")
        value: object = text
        # A bare word is text, so that a shell user need not quote it twice.
        with contextlib.suppress(tomllib.TOMLDecodeError):
            value = tomllib.loads(f"value = {text}")["value"]
        _set(settings, key.split("."), value, key)
    return settings


def _rename_old_keys(settings: dict[str, Any]) -> None:
    """Stored configs may give ResPPO's `gae_lambda` by its earlier name."""
    given = settings.get("algorithm")
    algorithms = given if isinstance(given, list) else [given]
    tables = [it for it in algorithms if isinstance(it, dict) and it.get("name") == "ResPPO"]
    if tables and isinstance(over := settings.get("over"), dict):
        rows = (row for it in over.values() for row in (it if isinstance(it, list) else [it]))
        tables += [over, *(row for row in rows if isinstance(row, dict))]
    for table in tables:
        if "trace_decay" in table:
            table["gae_lambda"] = table.pop("trace_decay")


_SPACING = {"count", "start", "stop", "log"}
_DOTTED = (
    "alpha",
    "threshold",
    "scale",
    "schedule",
    "multiplier_step_size",
    "relaxation_step_size",
)


def is_table(value: object) -> bool:
    """Whether it holds settings by name, and is no spacing."""
    return isinstance(value, dict) and bool(value) and not _SPACING & set(value)


def _flat(over: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads `threshold.damage = …` as a table, but it names one axis.

    A table under any other name is an axis of several settings.
    """
    axes: dict[str, Any] = {}
    for name, value in over.items():
        if not is_table(value):
            is_rows = isinstance(value, list) and all(isinstance(row, dict) for row in value)
            axes[prefix + name] = [_flat(row) for row in value] if is_rows else value
        elif prefix or name.partition(".")[0] in _DOTTED:
            axes |= _flat(value, f"{prefix}{name}.")
        else:
            axes[name] = _flat(value)
    return axes


def _takes(table: dict[str, Any], key: str) -> bool:
    """A key for all the algorithms, such as `steps`, passes over a direct method that lacks it."""
    entry = registry.find(table.get("name"))
    if entry is None or not entry.is_direct:
        return True
    return key in [field.name for field in dataclasses.fields(entry.load())]


def _belongs_inside(table: dict[str, Any], key: str) -> bool:
    """Whether the table is a wrapper, such as `Online`, that leaves this key to its algorithm."""
    if (entry := registry.find(table.get("name"))) is None:
        inner = table.get("algorithm") if "name" in table else None  # of a user's own wrapper
        return isinstance(inner, dict) and key in inner and key not in table
    fields = dataclasses.fields(entry.load())
    is_wrapper = any(field.metadata.get("wraps") for field in fields)
    return is_wrapper and key not in ("name", "label", *(field.name for field in fields))


def _set(table: object, path: list[str], value: object, key: str) -> None:
    """`path` is what remains, below this table, of the override's dotted `key`."""
    first, *rest = path
    if isinstance(table, list) and all(isinstance(entry, dict) for entry in table):
        _set_in_array(table, path, value, key)
    elif not isinstance(table, dict):
        raise ValueError(f"--set {key}: {first!r} is not in a section")
    elif first == "over" and rest:
        _set_axis(table.setdefault("over", {}), rest, value, key)
    elif _belongs_inside(table, first):
        _set(table.setdefault("algorithm", {}), path, value, key)
    elif rest:
        _set(table.setdefault(first, {}), rest, value, key)
    else:
        table[first] = value


def _set_in_array(tables: list[dict[str, Any]], path: list[str], value: object, key: str) -> None:
    """In the tables that the path names by index, label or name, or else in all that take it."""
    first, *rest = path
    aliases = [(str(i), table.get("label"), table.get("name")) for i, table in enumerate(tables)]
    chosen = [table for table, names in zip(tables, aliases, strict=True) if first in names]
    if rest and not chosen and first not in ("schedule", "scale", "optimizer", "seed"):
        known = [label or name or index for index, label, name in aliases]
        raise checks.unknown(f"entry in --set {key}:", first, known)
    if chosen and not rest:
        raise ValueError(f"--set {key} needs a key after it, as in {key}.steps")
    takers = [table for table in tables if _takes(table, first)]
    for table in chosen or takers:
        _set(table, rest if chosen else path, value, key)


def _set_axis(over: dict[str, Any], path: list[str], value: object, key: str) -> None:
    """An axis's name may hold dots, so only a last key that belongs to a spacing is split off."""
    if len(path) > 1 and is_table(over.get(path[0])):
        over = over[path[0]]
        path = path[1:]
    axis, last = ".".join(path[:-1]), path[-1]
    is_seed = last == "seed" and isinstance(over.get(axis), dict)
    is_spacing = len(path) > 1 and (last in _SPACING or is_seed)
    _set(over, [axis, last] if is_spacing else [".".join(path)], value, key)
