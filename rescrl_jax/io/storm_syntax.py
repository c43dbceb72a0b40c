"""A query's syntax tree, which Storm writes in JANI's JSON.

Storm's Python objects hide parts of a formula: the bound of C<=k, whether a bound is strict or on
a reward, which rewards accumulate, and the operands of & and |. Its JANI export has them all.
"""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stormpy.expressions import Variable
    from stormpy.io import JaniModel
    from stormpy.logic import Formula

Tree = Any  # a JANI expression: a dict with an "op", a name, a number or a boolean

_TEMPORAL = {"Pmin", "Pmax", "Emin", "Emax", "Smin", "Smax", "U", "W", "R", "F", "G"}


def syntax_tree(
    formula: "Formula", reward_names: Iterable[str], variables: Iterable["Variable"]
) -> Tree:
    """It raises RuntimeError for a formula that JANI cannot express."""
    import stormpy

    # The export omits a kind of reward that the model lacks. One that starts at 1 has every kind.
    context = empty_model(dict.fromkeys(reward_names, 1))
    for number, variable in enumerate(variables):
        if variable.has_boolean_type() or variable.has_numerical_type():
            context.add_constant(stormpy.io.JaniConstant(f"variable {number}", variable))
    query = stormpy.logic.Property("query", formula, set())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "query.jani")
        stormpy.io.export_jani_to_file(path, context, [query], check_valid=False)
        (exported,) = json.loads(path.read_bytes())["properties"]
    return exported["expression"]["values"]


def value_of(tree: Tree) -> float:
    """It raises RuntimeError for an expression that is not constant."""
    context = empty_model({"value": tree})  # which must outlive its variable
    (variable,) = context.global_variables
    return variable.init_expression.evaluate_as_double()


def is_temporal(tree: Tree) -> bool:
    """Whether it speaks of paths, and not only of one state."""
    if not isinstance(tree, dict):
        return False
    return tree.get("op") in _TEMPORAL or any(map(is_temporal, tree.values()))


def empty_model(values: dict[str, Tree]) -> "JaniModel":
    """A context for formulas: it has no moves, and a transient variable for each value."""
    import stormpy

    automaton = {"name": "a", "locations": [{"name": "l"}], "initial-locations": ["l"], "edges": []}
    model = {
        "jani-version": 1,
        "name": "context",
        "type": "mdp",
        "features": ["derived-operators"],
        "variables": [
            {"name": name, "type": "real", "transient": True, "initial-value": value}
            for name, value in values.items()
        ],
        "automata": [automaton],
        "system": {"elements": [{"automaton": "a"}]},
    }
    return stormpy.parse_jani_model_from_string(json.dumps(model))[0]
