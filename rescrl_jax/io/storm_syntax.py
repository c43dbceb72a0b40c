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
    from stormpy.io import JaniModel, PrismProgram
    from stormpy.logic import Formula, Property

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
    (exported,) = _exported(context, [query])["properties"]
    return exported["expression"]["values"]


def model_tree(program: "PrismProgram | JaniModel") -> Tree:
    """It raises RuntimeError for a program that JANI cannot express."""
    import stormpy

    is_prism = isinstance(program, stormpy.io.PrismProgram)
    return _exported(program.to_jani([])[0] if is_prism else program, [])


def _exported(model: "JaniModel", queries: list["Property"]) -> Tree:
    import stormpy

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "exported.jani")
        stormpy.io.export_jani_to_file(path, model, queries, check_valid=False)
        return json.loads(path.read_bytes())


def has_zero_divisor(tree: Tree) -> bool:
    """Whether it divides by the constant 0, other than in a command that is never enabled."""
    if isinstance(tree, list):
        return any(map(has_zero_divisor, tree))
    if not isinstance(tree, dict) or tree.get("guard", {}).get("exp") is False:
        return False
    is_division = tree.get("op") in ("/", "%")
    return (is_division and tree["right"] == 0) or has_zero_divisor(list(tree.values()))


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
    """A context for formulas: it has no transitions, and a transient variable for each value."""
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
