"""Detecting labels that differ only by a typing or pasting error."""

import html
import re
import unicodedata

import numpy as np
import pandas as pd

from rescrl_jax.model import checks

_TAG_OR_TERMINAL_CODE = re.compile(r"</?[a-z][^<>]*>|\x1b\[[0-9;]*[a-z]")
_EMPHASIS_OR_QUOTES = re.compile(r"[*_`\"'“‘]+(.+?)[*_`\"'”’]+")
_LAST_FULL_STOP = re.compile(r"[.。]+0*$")


def likeness(label: str) -> str:
    """The label without case, width, markup, invisible characters, spacing or a last full stop."""
    text = unicodedata.normalize("NFKC", html.unescape(label)).casefold()
    text = " ".join(_TAG_OR_TERMINAL_CODE.sub("", text).split())
    if not text.isprintable():
        text = "".join(filter(str.isprintable, text))
    if wrapped := _EMPHASIS_OR_QUOTES.fullmatch(text):
        text = wrapped[1]
    return _LAST_FULL_STOP.sub("", text).replace("_", " ").strip() or label


def plainly_intended(rows: pd.DataFrame) -> pd.Series:
    """By label, whether the model's rows show that it is not a misspelling of a similar label.

    A typo takes rows from the intended label. So either it splits one probability distribution, or
    it has rows that the intended label then lacks, and nothing else in the model confirms it.

    Args:
        rows: with a `label`, its `family` of look-alikes, the `place` at which it is used, the
            probability `chance`, and whether other rows confirm the label (`is_vouched_for`).
    """
    alone = rows.groupby(["label", "place"])
    together = rows.groupby(["family", "place"])
    is_shared = together["label"].transform("nunique") > 1
    sums_to_one = abs(together["chance"].transform("sum") - 1) <= checks.ROUNDING
    is_partial = abs(alone["chance"].transform("sum") - 1) > checks.ROUNDING
    is_split = (is_shared & sums_to_one & is_partial).groupby(rows["label"]).any()
    return (is_shared | rows["is_vouched_for"]).groupby(rows["label"]).any() & ~is_split


def families_of(labels: np.ndarray) -> np.ndarray:
    """For each label, a number that it shares with its look-alikes."""
    return pd.factorize(np.array([likeness(label) for label in labels], object))[0]
