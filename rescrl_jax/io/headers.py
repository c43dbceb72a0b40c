"""Finding a CSV's header, and matching its column names to the expected ones."""

import csv
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rescrl_jax.io.text import clean_label
from rescrl_jax.parsing import column_key

_DELIMITERS = ",;\t|"


class Naming(NamedTuple):
    names: Mapping[str, Sequence[str]]  # for each of our columns. The first outranks the others
    required: Sequence[str]
    advice: str  # for a table that lacks one of those

    def keys_of(self, headers: Sequence[str]) -> list[str]:
        """For each header, the key of our column that it is, or else its own."""
        found = list(map(column_key, headers))
        ours = set(map(column_key, self.names))
        keys = ["" if key in ours else key for key in found]
        taken = {column_key(spellings[0]) for spellings in self.names.values()}
        for name, (first, *others) in self.names.items():
            wanted = {column_key(first)}
            if not wanted & set(found):
                wanted = set(map(column_key, others)) - taken
            positions = [position for position, key in enumerate(found) if key in wanted]
            if len({found[position] for position in positions}) > 1:
                both = " and ".join(repr(headers[position]) for position in positions)
                raise ValueError(f"the columns {both} could each be {name!r}.{self.advice}")
            for position in positions:
                keys[position] = column_key(name)
        return keys

    def missing(self, headers: Sequence[str]) -> list[str]:
        found = set(map(column_key, headers))
        spellings = (self.names[name] for name in self.required)
        return [names[0] for names in spellings if found.isdisjoint(map(column_key, names))]


def find_header(lines: list[str], naming: Naming) -> tuple[int, str, list[str]]:
    """The number of its line, its delimiter and its cells."""

    def attempt(number: int, delimiter: str) -> tuple[list[str], int, str, list[str]]:
        line = lines[number][: csv.field_size_limit()].replace("\0", "")
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return naming.missing(cells), number, delimiter, [clean_label(cell) for cell in cells]

    attempts = itertools.starmap(attempt, itertools.product(range(len(lines)), _DELIMITERS))
    missing, number, delimiter, headers = min(attempts, key=lambda found: len(found[0]))
    if len(missing) == len(naming.required):
        problem = f"no header with the columns {', '.join(missing)} is in the first lines"
        raise ValueError(f"{problem}.{naming.advice}")
    if missing:
        problem = f"the header has no column {missing[0]!r}: {headers}"
        raise ValueError(f"line {number + 1}: {problem}.{naming.advice}")
    return number, delimiter, headers
