"""Small JAX environments, on each of which constrained PPO is known to go wrong in its own way."""

import jax
import jax.numpy as jnp
import numpy as np

import rescrl_jax as rc


def _box(dimensions, radius=1.0):
    return np.full(dimensions, -radius), np.full(dimensions, radius)


def detour(wall=0.6, hazard=0.5, fuel=8.0):
    """The goal lies behind a hazard. Stopping short of it is feasible, and a poor local optimum."""
    goal = np.array([1.0, 0.0], "f")

    def reset(key):
        position = -goal + 0.15 * jax.random.normal(key, (2,))
        return position, position

    def step(key, position, push):
        position = position + 0.12 * push + 0.02 * jax.random.normal(key, (2,))
        signals = {
            "reward": 1 - jnp.linalg.norm(position - goal) / 2,
            "hazard": (abs(position[0]) < 0.35) & (abs(position[1]) < wall),
            "fuel": jnp.sum(push**2),
        }
        return position, position, signals, False

    constraints = [f"hazard<={hazard}", f"fuel<={fuel}"]
    return rc.Environment(reset, step, actions=_box(2), horizon=40, constraints=constraints)


def swing_up(gravity=10.0, torque=10.0, down=25.0):
    """A weak motor must swing a pendulum up. If λ rises before that is learnt, it never is."""

    def observed(angle, speed):
        return jnp.array([jnp.cos(angle), jnp.sin(angle), speed]), (angle, speed)

    def reset(key):
        angle, speed = jax.random.uniform(key, (2,), minval=-1)
        return observed(np.pi * angle, speed)

    def step(key, state, action):
        angle, speed = state
        angle = (angle + np.pi) % (2 * np.pi) - np.pi
        (push,) = action
        reward = -(angle**2 + 0.1 * speed**2 + 0.001 * push**2)
        speed = jnp.clip(speed + 0.05 * (1.5 * gravity * jnp.sin(angle) + 3 * push), -8, 8)
        angle += 0.05 * speed
        signals = {"reward": reward, "torque": push**2, "down": jnp.cos(angle) < 0.9}
        return *observed(angle, speed), signals, False

    constraints = [f"torque<={torque}", f"down<={down}"]
    return rc.Environment(reset, step, actions=_box(1, 2.0), horizon=200, constraints=constraints)


def hill(power=0.0015):
    """Continuous mountain car. The only gain is at the top, and every push costs."""

    def reset(key):
        state = jnp.array([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0])
        return state, state

    def step(key, state, action):
        (position, speed), (push,) = state, action
        speed = jnp.clip(speed + power * push - 0.0025 * jnp.cos(3 * position), -0.07, 0.07)
        position = jnp.maximum(position + speed, -1.2)
        state = jnp.array([position, jnp.where(position > -1.2, speed, 0)])
        has_arrived = position >= 0.45
        return state, state, {"reward": 100.0 * has_arrived - 0.1 * push**2}, has_arrived

    return rc.Environment(reset, step, actions=_box(1), horizon=999)


def lake(holes=(5, 7, 11, 12), most=0.1):
    """The slippery 4 × 4 FrozenLake, with a bound on the probability of falling in."""
    moves = np.array([[0, -1], [1, 0], [0, 1], [-1, 0]])  # left, down, right and up

    def step(key, cell, action):
        direction = (action + jax.random.randint(key, (), -1, 2)) % 4
        row, column = jnp.clip(jnp.array(divmod(cell, 4)) + jnp.asarray(moves)[direction], 0, 3)
        cell = 4 * row + column
        has_fallen, has_arrived = jnp.isin(cell, jnp.array(holes)), cell == 15
        signals = {"reward": has_arrived, "hole": has_fallen}
        return jax.nn.one_hot(cell, 16), cell, signals, has_fallen | has_arrived

    def reset(key):
        return jax.nn.one_hot(0, 16), jnp.int32(0)

    return rc.Environment(reset, step, actions=4, horizon=100, constraints=[f"hole<={most}"])


def point_goal(hazards=8, most=25.0):
    """A robot with a lidar visits goals among hazards, like Safety-Gymnasium's PointGoal."""
    angles = np.arange(16) * np.pi / 8
    rays = np.array([np.cos(angles), np.sin(angles)], "f")

    def observed(state):
        cos, sin = jnp.cos(state["heading"]), jnp.sin(state["heading"])
        offsets = jnp.vstack([state["goal"], state["hazards"]]) - state["position"]
        offsets = offsets @ jnp.array([[cos, -sin], [sin, cos]])  # in the robot's own frame
        distances = jnp.linalg.norm(offsets, axis=1, keepdims=True) + 1e-6
        directions = offsets / distances
        alignment = jnp.clip((directions[1:] @ rays - 0.85) / 0.15, 0, 1)
        lidar = jnp.max(alignment * jnp.maximum(1 - distances[1:] / 1.5, 0), axis=0)
        parts = directions[0], jnp.exp(-distances[0]), state["speed"][None], lidar
        return jnp.concatenate(parts), state

    def clear_spot(key, places):
        spots = jax.random.uniform(key, (4, 2), minval=-1.5, maxval=1.5)
        clearance = jnp.linalg.norm(spots[:, None] - places, axis=-1).min(axis=1)
        return spots[jnp.argmax(clearance > 0.5)]

    def reset(key):
        hazard_key, start_key, heading_key, goal_key = jax.random.split(key, 4)
        places = jax.random.uniform(hazard_key, (hazards, 2), minval=-1.5, maxval=1.5)
        state = {
            "position": clear_spot(start_key, places),
            "heading": 2 * np.pi * jax.random.uniform(heading_key),
            "speed": jnp.zeros(()),
            "goal": clear_spot(goal_key, places),
            "hazards": places,
        }
        return observed(state)

    def step(key, state, action):
        throttle, turn = action
        heading, speed = state["heading"] + 0.1 * turn, 0.9 * state["speed"] + 0.1 * throttle
        forward = jnp.array([jnp.cos(heading), jnp.sin(heading)])
        position = state["position"] + 0.025 * speed * forward
        before, after = (
            jnp.linalg.norm(state["goal"] - at) for at in (state["position"], position)
        )
        has_arrived = after < 0.3
        signals = {
            "reward": before - after + has_arrived,
            "cost": jnp.linalg.norm(state["hazards"] - position, axis=1).min() < 0.2,
        }
        goal = jnp.where(has_arrived, clear_spot(key, state["hazards"]), state["goal"])
        moved = {"position": position, "heading": heading, "speed": speed, "goal": goal}
        return *observed(state | moved), signals, False

    constraints = [f"cost<={most}"]
    return rc.Environment(reset, step, actions=_box(2), horizon=1000, constraints=constraints)
