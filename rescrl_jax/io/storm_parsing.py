"""A user's program, query and constants, converted to the forms that Storm's parsers accept."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from rescrl_jax.io.storm_syntax import Tree, empty_model, syntax_tree

if TYPE_CHECKING:
    from stormpy.expressions import Expression, Variable
    from stormpy.io import JaniModel, PrismProgram
    from stormpy.logic import Formula, Property
    from stormpy.models import SparseModel

    Program: TypeAlias = PrismProgram | JaniModel

SUPPORTED = (
    "A query is P over F, U or G, with or without a step bound; R over F, C, C<=k, LRA or S; T "
    "over F; LRA or S of some states; or multi(...) of them."
)
# Storm cannot parse G<=k, so it is given an until whose left side is this label.
BOUNDED_ALWAYS = "_bounded_always"
# Nor can it export an R that names no reward structure, so that is given this name.
DEFAULT_REWARD = "_default_reward"

_BOUNDED_G = re.compile(r"\[\s*G\s*(?=<)")
_UNNAMED_R = re.compile(r"\bR(?=\s*(min|max)?\s*[=<>][^\[\]]*\[)")
_COMMENT_OR_STRING = re.compile(r'//.*|"[^"\n]*"')
_MODEL_TYPE = re.compile(
    r"\b(mdp|nondeterministic|dtmc|probabilistic|ctmc|stochastic|ctmdp|ma|pomdp|pta|smg)\b"
)
_SYNONYMS = {"nondeterministic": "mdp", "probabilistic": "dtmc", "stochastic": "ctmc"}


class Parsed(NamedTuple):
    """With every constant replaced by its value."""

    program: "Program"  # empty for a DRN file, which lists its states
    query: "Property"
    has_bounded_always: bool
    has_default_reward: bool


def parse(
    text: str, scratch: Path, query: str | None, constants: Mapping[str, object] | str | None
) -> Parsed:
    """The suffix of `scratch`, a file that may be written, gives the format."""
    import stormpy

    stored = []
    if scratch.suffix == ".jani":
        program, stored = stormpy.parse_jani_model_from_string(text)
    elif scratch.suffix == ".drn":
        program = empty_model({})  # which keeps the query's expressions alive
    else:
        scratch.write_text(_with_model_type_first(text), "utf-8")
        program = stormpy.parse_prism_program(scratch, prism_compatibility=True)
        if not program.nr_modules:
            raise ValueError("it has no module")
        structures = [structure.name for structure in program.reward_models]
        if "" in structures[1:] and _UNNAMED_R.search(str(query)):
            raise ValueError(
                "name a reward structure: a bare R is the first in PRISM, the unnamed one in Storm"
            )
    named = {entry.get_name(): entry for entry in stored}
    if not isinstance(query, str):
        hint = f" The file's properties are: {', '.join(named)}." if named else ""
        raise ValueError(f"give a query, such as --query 'Pmax=? [F \"goal\"]' (or query=).{hint}")
    values = constant_texts(constants)
    if scratch.suffix == ".jani" and _is_stored(query, text, named):
        return Parsed(
            *_instantiated(program, named[query], values),
            has_bounded_always=False,
            has_default_reward=False,
        )
    return Parsed(
        *_instantiated(program, _parse_query(query, program, values), values),
        has_bounded_always=bool(_BOUNDED_G.search(query)),
        has_default_reward=bool(_UNNAMED_R.search(query)),
    )


def read_drn(text: str, scratch: Path) -> "SparseModel":
    import stormpy

    scratch.write_text(text, "utf-8")
    options = stormpy.io.DirectEncodingParserOptions()
    options.build_choice_labeling = True
    return stormpy.build_model_from_drn(scratch, options=options)


def as_typed(formula: object) -> str:
    """A formula's text for names and messages, without the stand-ins."""
    text = str(formula).replace(f'"{BOUNDED_ALWAYS}" U', "G").replace("true U", "F")
    return text.replace(f'{{"{DEFAULT_REWARD}"}}', "")


def unsupported(formula: "Formula") -> ValueError:
    return ValueError(f"{as_typed(formula)} is not supported. {SUPPORTED}")


def operators_of(query: "Formula") -> list["Formula"]:
    return query.subformulas if query.is_multi_objective_formula else [query]


def query_tree(parsed: Parsed) -> Tree:
    """The whole query's syntax tree."""
    whole = parsed.query.get_raw_formula()
    operators = operators_of(whole)
    for operator in operators:
        _require_finite_bounds(operator)
    rewards = [entry.reward_name for entry in operators if entry.is_reward_operator_formula]
    try:
        return syntax_tree(whole, rewards, parsed.program.expression_manager.get_variables())
    except RuntimeError:
        raise unsupported(whole) from None


def _require_finite_bounds(operator: "Formula") -> None:
    """In floating point, since a division by zero in Storm's exact arithmetic ends the process."""
    from stormpy import logic

    if not isinstance(operator, logic.OperatorFormula):
        raise unsupported(operator)
    path = operator.subformula
    bounds = [operator.threshold_expr] if operator.has_bound else []
    if path.is_bounded_until_formula and not (path.is_multi_dimensional or path.has_lower_bound):
        bounds.append(path.upper_bound_expression)
    for bound in bounds:
        if bound.contains_variables() or not math.isfinite(bound.evaluate_as_double()):
            raise ValueError(f"the bound {bound} in {as_typed(operator)} must be a finite constant")


def _unknown(kind: str, name: str, known: Iterable[str]) -> ValueError:
    from rescrl_jax.model import checks  # it imports JAX, which `storm_trial` starts without

    return checks.unknown(kind, name, known)


def _with_model_type_first(text: str) -> str:
    """PRISM takes the keyword anywhere, and assumes mdp. Lines keep their numbers."""
    code = _COMMENT_OR_STRING.sub(lambda match: " " * len(match[0]), text)
    if (keyword := _MODEL_TYPE.search(code)) is None:
        return f"mdp {text}"
    rest = text[: keyword.start()] + " " * len(keyword[0]) + text[keyword.end() :]
    return f"{_SYNONYMS.get(keyword[0], keyword[0])} {rest}"


def _is_stored(query: str, text: str, named: Mapping[str, "Property"]) -> bool:
    """Whether it names a JANI file's property. Storm drops those that it cannot read."""
    filters = {
        entry["name"]: entry["expression"] for entry in json.loads(text).get("properties", [])
    }
    if query not in filters:
        if filters and query.isidentifier():
            raise _unknown("property", query, filters)
        return False
    if query not in named:
        raise ValueError(f"Storm cannot read the property {query!r}. {SUPPORTED}")
    # Over the one initial state, these functions all give its value.
    is_value = filters[query]["fun"] in ("values", "min", "max", "sum", "avg")
    if not is_value or filters[query]["states"] != {"op": "initial"}:
        raise ValueError(
            f"the filter of {query!r} is not supported: it must ask for the initial state's value"
        )
    return True


def _parse_query(text: str, program: "Program", values: dict[str, str]) -> "Property":
    """A constant that the program lacks is declared for the query, as in a properties file."""
    import stormpy

    declarations = "".join(
        f"const {_type_of(name, value)} {name}; "
        for name, value in values.items()
        if name.isidentifier() and not program.expression_manager.has_variable(name)
    )
    parsable = _BOUNDED_G.sub(f'["{BOUNDED_ALWAYS}" U', text)
    parsable = _UNNAMED_R.sub(f'R{{"{DEFAULT_REWARD}"}}', parsable)
    try:
        query = stormpy.parse_property(declarations + parsable, program)
    except RuntimeError as error:
        raise ValueError(
            f"the query {text!r} cannot be parsed. Check its variables, constants and labels. "
            + SUPPORTED
        ) from error
    # Storm has no accessor for a filter, so compare with the property that has none.
    unfiltered = stormpy.logic.Property(query.get_name(), query.get_raw_formula(), set())
    if str(query) != str(unfiltered):
        raise ValueError("a filter is not supported: a query is answered for the initial state")
    return query


def constant_texts(constants: Mapping[str, object] | str | None) -> dict[str, str]:
    if isinstance(constants, Mapping):
        return {str(name): str(value).lower() for name, value in constants.items()}
    if not isinstance(constants, str | None):
        raise ValueError(
            f"constants must be a dict, or text such as 'N=3,p=0.5', not {constants!r}"
        )
    values: dict[str, str] = {}
    for definition in filter(str.strip, (constants or "").split(",")):
        name, equals, value = map(str.strip, definition.partition("="))
        if not equals or name in values:
            raise ValueError(f"give each constant once, as in N=3,p=0.5, not {constants!r}")
        values[name] = value.lower()
    return values


def _instantiated(
    program: "Program", query: "Property", values: dict[str, str]
) -> tuple["Program", "Property"]:
    import stormpy

    constants = program.constants
    in_program = {entry.name: entry.expression_variable for entry in constants if not entry.defined}
    defined = {entry.name for entry in constants if entry.defined}
    in_query = {variable.name: variable for variable in query.get_undefined_constants()}
    undefined = in_query | in_program
    for name in values:
        if name in defined:
            raise ValueError(f"the file already gives the constant {name} a value")
        if name not in undefined:
            raise _unknown("constant", name, undefined)
    if missing := [name for name in undefined if name not in values]:
        raise ValueError(f"give the constants {', '.join(missing)}, with --constants or constants=")
    literals = {variable: _literal(variable, values[name]) for name, variable in undefined.items()}
    (query,) = stormpy.developer.substitute_constants_in_properties([query], literals)
    definitions = {variable: literals[variable] for variable in in_program.values()}
    return stormpy.instantiate_constants(program, definitions)[0], query


def _literal(constant: "Variable", text: str) -> "Expression":
    """Of the constant's declared type."""
    import stormpy

    given = _type_of(constant.name, text)
    if constant.has_boolean_type():
        if given == "bool":
            return constant.manager.boolean(text == "true")
        expected = "true or false"
    elif constant.has_integer_type():
        if given == "int":
            return constant.manager.integer(int(Fraction(text)))
        expected = "a whole number of at most 63 bits"
    else:
        if given != "bool":
            return constant.manager.rational(stormpy.Rational(str(Fraction(text))))
        expected = "a number"
    raise ValueError(f"the constant {constant.name} is {text}, but must be {expected}")


def _type_of(name: str, text: str) -> str:
    """PRISM's narrowest type for a constant's value."""
    if text in ("true", "false"):
        return "bool"
    try:
        number = Fraction(text)
    except (ValueError, ZeroDivisionError):
        raise ValueError(
            f"the constant {name} is {text!r}, but must be a number, true or false"
        ) from None
    return "int" if number.denominator == 1 and abs(number) < 2**63 else "double"
