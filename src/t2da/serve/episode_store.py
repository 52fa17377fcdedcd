"""Active episodes: one actor each, expired when idle."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cachetools import TTLCache
from starlette.exceptions import HTTPException

from t2da.agent import Actor
from t2da.serve.errors import make_limit_error
from t2da.serve.settings import Limits


class EpisodeStore:
    """Used only from the event loop's thread, so it needs no lock."""

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self._limits = limits
        self._idle: TTLCache[str, Actor] = TTLCache(limits.episodes, limits.idle_seconds, clock)
        self._busy: dict[str, Actor] = {}  # these cannot expire during a request

    def __len__(self) -> int:
        return len(self._idle) + len(self._busy)

    def __contains__(self, episode_id: str) -> bool:
        return episode_id in self._idle or episode_id in self._busy

    def check_capacity(self) -> None:
        """Reject a new episode, since evicting the oldest could stop a moving machine."""
        if len(self) >= self._limits.episodes:
            raise make_limit_error("active episodes", self._limits.episodes)

    def add_actor(self, actor: Actor) -> str:
        self.check_capacity()
        episode_id = secrets.token_hex(16)  # unguessable, so it also authorizes its client
        self._idle[episode_id] = actor
        return episode_id

    def pop_actor(self, episode_id: str) -> Actor:
        if episode_id in self._busy:
            raise HTTPException(409, "The episode is processing another request. Send one at a time.")
        try:
            return self._idle.pop(episode_id)
        except KeyError:
            cause = f"it was never created, was deleted, or expired after {self._limits.idle_seconds:g} s"
            raise HTTPException(404, f"Unknown episode {episode_id!r}: {cause}.") from None

    def discard_actor(self, episode_id: str) -> None:
        """Like `pop_actor`, but an unknown or expired `episode_id` is no error."""
        self._idle.pop(episode_id, None)

    @contextmanager
    def acquire_actor(self, episode_id: str) -> Iterator[Actor]:
        self._busy[episode_id] = self.pop_actor(episode_id)
        try:
            yield self._busy[episode_id]
        finally:
            self._idle[episode_id] = self._busy.pop(episode_id)
