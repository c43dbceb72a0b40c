"""How often a policy is called FEASIBLE, on environments whose true mean cost is known."""

import jax

from common import table

SEEDS = 200


def main():
    from known_costs import event, lognormal, normal, statuses, uneven

    tasks = {
        "normal totals": normal(horizon=100),
        "a crash in 3% of episodes": event(0.03, horizon=100),
        "a crash in 0.5%": event(0.005, horizon=100),
        "a crash in 5%, horizon 1,000": event(0.05, horizon=1000),
        "lognormal totals, σ = 1.5": lognormal(1.5, horizon=100),
        "1% of episodes last 1,000 steps, the rest one": uneven(0.01, horizon=1000),
        "20% last 200 steps, the rest one": uneven(0.2, horizon=200),
    }
    rows = []
    for name, task in tasks.items():
        # Of the default evaluation's first round, whose episodes take 100,000 steps.
        environment = task.environment()
        is_uneven = "the rest" in name
        episodes = environment.evaluation_episodes * (task.horizon / task.mean if is_uneven else 1)
        error = task.deviation / episodes**0.5
        thresholds = [task.mean / 3, task.mean - 1e-3 * error, task.mean + 3 * error]
        with jax.enable_x64(False):
            threefold, barely, met = statuses(task, thresholds, SEEDS)
        shares = [(found == "FEASIBLE").mean().item() for found in (threefold, barely, met)]
        shares.append((met == "NOT_CONVERGED").mean().item())
        rows.append([name, *(f"{share:.1%}" for share in shares)])
    header = ["task", "FEASIBLE, violated threefold", "barely violated", "met by 3 standard errors"]
    table(f"Statuses, over {SEEDS} seeds", [*header, "NOT_CONVERGED though met"], rows)
