"""Spreading the copies of a Gymnasium environment over processes."""

import contextlib
import functools

import cloudpickle
import gymnasium
import loky  # noqa: F401, as it registers its way of starting a process
import numpy as np

from rescrl_jax.batching.python_code import variables_read_by
from rescrl_jax.model.gym.copies import Copies, Make, Raised, Totalled, Worker


class InProcess:
    def __init__(self, make: Make, totalled: Totalled) -> None:
        self._copies = Copies(make, totalled)

    def call(self, method: str, *arguments: object) -> list[list[np.ndarray]]:
        return [getattr(self._copies, method)(*arguments)]

    def close(self) -> None:
        self._copies.close()


class InWorkers:
    def __init__(self, payload: bytes, count: int) -> None:
        """`payload` is from `pickled`."""
        workers = [functools.partial(Worker, payload, index, count) for index in range(count)]
        # A fork can deadlock beside JAX's threads, and "spawn" would run the user's script again.
        self._vector = gymnasium.vector.AsyncVectorEnv(
            workers, shared_memory=False, context="loky", daemon=False
        )
        self._is_waiting = False

    def call(self, method: str, *arguments: object) -> list[list[np.ndarray]]:
        """The result of this method of each worker's `Copies`."""
        self._is_waiting = True
        try:
            results = self._vector.call("serve", method, *arguments)
        except (EOFError, ConnectionError):
            raise RuntimeError(
                "a process that steps the environment has crashed or was killed. To debug it in "
                "this process, pass workers=0 to from_gymnasium."
            ) from None
        self._is_waiting = False
        for result in results:
            if isinstance(result, Raised):
                raise result.rebuilt()
        return list(results)

    def close(self) -> None:
        if not self._is_waiting:
            self._vector.close()
            return
        for process in self._vector.processes:
            process.terminate()
            process.join()
        self._vector.closed = True


def pickled(make: Make, totalled: Totalled, classes: list[type]) -> bytes:
    """With what a new process would not know: the ids registered and the variables set here."""
    registered = {}
    for name, spec in gymnasium.registry.items():
        # Another environment's entry must not stop this one.
        with contextlib.suppress(Exception):
            if not str(spec.entry_point).startswith("gymnasium."):
                cloudpickle.dumps(spec)
                registered[name] = spec
    try:
        return cloudpickle.dumps((make, totalled, registered, variables_read_by(make, classes)))
    except Exception as error:
        raise ValueError(
            f"the function that makes the environment cannot be sent to a worker process: {error}. "
            "Create that object inside the function, or pass workers=0 to stay in this process."
        ) from error
