"""A hospital ward in continuous time, solved for a deterministic policy.

Emergencies and planned patients share the beds. The ward may turn planned patients away, and may
pay overtime to discharge everyone sooner. Rates and money are per day.
"""

from collections import namedtuple

import rescrl_jax as rc

Beds = namedtuple("Beds", "emergency planned")
Rule = namedtuple("Rule", "admit hurry")


def ward(beds=20, full=0.02, overtime=0.2):
    def events(now, rule):
        room, speed = sum(now) < beds, 1 + 0.25 * rule.hurry
        yield 2.4 * room, Beds(now.emergency + 1, now.planned), {}
        yield 3.0 * room * rule.admit, Beds(now.emergency, now.planned + 1), {"reward": 5000}
        yield speed * now.emergency / 5, Beds(now.emergency - 1, now.planned), {}
        yield speed * now.planned / 3, Beds(now.emergency, now.planned - 1), {}

    def daily(now, rule):
        return {"reward": -1500 * rule.hurry, "full": sum(now) == beds, "overtime": rule.hurry}

    rules = [Rule(admit, hurry) for admit in (False, True) for hurry in (False, True)]
    words = {"long_run": True, "constraints": [f"full<={full}", f"overtime<={overtime}"]}
    return rc.CMDP.from_function(events, Beds(0, 0), rules, rates=daily, **words)


def main():
    problem = ward()
    told = rc.report(problem, rc.solve(problem, algorithm=rc.Deterministic()))
    print(told)
    rc.plots.plot_policy(told).figure.savefig("ward.png")
    return told


if __name__ == "__main__":
    main()
