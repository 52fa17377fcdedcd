"""Environments that step in lockstep, in this process or in worker processes. Imports no PyTorch."""

import math
import signal
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
from joblib.externals.loky.backend import get_context

from t2da.data.tasks import Params
from t2da.errors import UserError
from t2da.runtime.images import resize_frame
from t2da.suites import Simulator
from t2da.suites.gym_adapter import DefensiveCopy, request_frames, split_observation

type ImageShapes = Mapping[str, tuple[int, int]]  # the (height, width) of each camera to read
type Workers = Sequence[Connection]


class StepResult(NamedTuple):
    observation: np.ndarray  # (O,)
    frames: dict[str, np.ndarray]  # of the requested cameras
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info_values: Sequence[float] = ()  # of the simulator's `info_metrics`


class EnvBatch:
    """Arguments and results are keyed by an episode's index."""

    def __init__(
        self, simulator: Simulator, tasks: Mapping[int, Params], first_env: gym.Env | None = None
    ) -> None:
        self._info_keys = tuple(simulator.evaluation_spec.info_metrics)
        with ExitStack() as stack:
            self._envs = {
                index: stack.enter_context(
                    DefensiveCopy(first_env if first_env and index == 0 else simulator.make_env(params))
                )
                for index, params in tasks.items()
            }
            self._stack = stack.pop_all()

    def reset_envs(self, seeds: Mapping[int, int], cameras: ImageShapes) -> dict[int, StepResult]:
        results = {}
        for index, env in self._envs.items():
            request_frames(env, bool(cameras))
            results[index] = StepResult(*_select_cameras(env.reset(seed=seeds[index])[0], cameras))
        return results

    def step_envs(self, actions: Mapping[int, np.ndarray], cameras: ImageShapes) -> dict[int, StepResult]:
        results = {}
        for index, action in actions.items():
            request_frames(self._envs[index], bool(cameras))
            observation, reward, terminated, truncated, info = self._envs[index].step(action)
            results[index] = StepResult(
                *_select_cameras(observation, cameras),
                np.asarray(reward).item(),
                bool(terminated),
                bool(truncated),
                [float(info[key]) for key in self._info_keys],
            )
        return results

    def close(self) -> None:
        self._stack.close()


class WorkerEnvBatch:
    """An EnvBatch that is divided among `workers`. The results do not depend on their number."""

    def __init__(self, simulator: Simulator, tasks: Sequence[Params], workers: Workers) -> None:
        self._workers, self._shares = workers, partition_tasks(tasks, len(workers))
        self._call_workers("open", [(simulator, share) for share in self._shares])

    def reset_envs(self, seeds: Mapping[int, int], cameras: ImageShapes) -> dict[int, StepResult]:
        return self._call_workers("reset_envs", [(seeds, cameras)] * len(self._workers))

    def step_envs(self, actions: Mapping[int, np.ndarray], cameras: ImageShapes) -> dict[int, StepResult]:
        shares = ({index: actions[index] for index in share if index in actions} for share in self._shares)
        return self._call_workers("step_envs", [(share, cameras) for share in shares])

    def close(self) -> None:
        """A worker closes its environments when it opens others, and when it exits."""

    def _call_workers(self, method: str, arguments: Sequence[tuple]) -> dict[int, StepResult]:
        try:
            for worker, worker_arguments in zip(self._workers, arguments, strict=True):
                worker.send_bytes(cloudpickle.dumps((method, worker_arguments)))
            replies = [worker.recv() for worker in self._workers]
        except (EOFError, ConnectionError) as error:
            raise UserError(
                "An environment's worker process exited: it crashed or ran out of memory. "
                "OMP_NUM_THREADS=1 runs the environments without workers."
            ) from error
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return {index: result for reply in replies for index, result in reply.items()}


def partition_tasks(tasks: Sequence[Params], share_count: int) -> list[dict[int, Params]]:
    """Equal tasks stay adjacent and in few shares, since their environments may share a renderer."""
    groups: dict[str, list[int]] = {}
    for index, params in enumerate(tasks):
        groups.setdefault(repr(params), []).append(index)
    piece_count = math.ceil(share_count / len(groups))
    pieces = [group[start::piece_count] for group in groups.values() for start in range(piece_count)]
    return [
        {index: tasks[index] for piece in pieces[start::share_count] for index in piece}
        for start in range(share_count)
    ]


@contextmanager
def start_workers(worker_count: int) -> Iterator[Workers]:
    """Yield no workers for a `worker_count` of 1. Unlike multiprocessing, loky never reruns `__main__`."""
    context, workers = get_context("loky"), []
    with ExitStack() as stack:
        for _ in range(worker_count if worker_count > 1 else 0):
            connection, worker_connection = context.Pipe()
            process = context.Process(
                target=_serve_requests, args=(worker_connection,), env={"OMP_NUM_THREADS": "1"}
            )
            process.start()
            worker_connection.close()
            stack.callback(process.join)
            workers.append(connection)
        try:
            yield workers
        finally:
            for connection in workers:
                connection.close()


def _serve_requests(connection: Connection) -> None:
    """Runs until the main process closes `connection`, or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process handles it
    with ExitStack() as stack, suppress(EOFError, ConnectionError):
        while request := connection.recv_bytes():
            reply: Any = {}
            try:
                method, arguments = cloudpickle.loads(request)
                if method == "open":
                    stack.close()
                    batch = EnvBatch(*arguments)
                    stack.callback(batch.close)
                else:
                    reply = getattr(batch, method)(*arguments)
            except Exception as error:  # the user's code can raise anything
                error.add_note(traceback.format_exc())
                reply = error
            connection.send_bytes(cloudpickle.dumps(reply))


def _select_cameras(observation: Any, cameras: ImageShapes) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    values, frames = split_observation(observation)
    return values, {camera: resize_frame(frames[camera], size) for camera, size in cameras.items()}
