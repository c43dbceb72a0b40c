"""Converting a problem for the exact NumPy solver.

Each criterion's solver is imported when it is first needed, to keep start-up fast.
"""

from typing import TYPE_CHECKING, Any

from rescrl_jax.model.problem import Problem

if TYPE_CHECKING:
    from rescrl_jax.host.model import Model


def host_model(problem: Problem) -> "Model":
    """The problem's data must be NumPy's float64."""
    criterion: Any = problem.evaluator
    transitions = criterion.transitions
    signals, initial, mask = criterion.signals, criterion.initial, criterion.mask
    if problem.criterion == "discounted":
        from rescrl_jax.host.criteria.discounted import DiscountedModel

        discount = float(criterion.discount)
        return DiscountedModel(transitions.to_scipy(), signals, initial, mask, discount)
    if problem.criterion == "horizon":
        from rescrl_jax.host.criteria.horizon import HorizonModel

        matrices, which = transitions.matrices()
        discounted = [float(criterion.discount) * matrix for matrix in matrices]
        timed = criterion.timed.signals, criterion.timed.final
        return HorizonModel((discounted, which), signals, timed, initial, mask)
    if problem.criterion == "episodic":
        from rescrl_jax.host.criteria.episodes import EpisodesModel

        resting = criterion.resting_pairs()
        return EpisodesModel(transitions.to_scipy(), signals, initial, mask, resting)
    from rescrl_jax.host.criteria.long_run import LongRunModel

    return LongRunModel(transitions.to_scipy(), signals, initial, mask)
