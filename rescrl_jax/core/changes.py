"""Where a history passes from one sweep to the next."""

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import xarray


def changes_of(results: "xarray.Dataset") -> list[int]:
    """The steps at which a sweep was warm-started from an earlier one."""
    return json.loads(results.attrs.get("changes", "[]"))
