"""The ASGI application factory."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles

from t2da.agent import Agent
from t2da.agent.serialization import load
from t2da.feature_names import strip_key_prefixes
from t2da.pipeline.playing import Player
from t2da.serve.episode_store import EpisodeStore
from t2da.serve.errors import ERROR_RESPONSES, add_error_handlers
from t2da.serve.instruction_cache import InstructionCache
from t2da.serve.middleware import AccessMiddleware
from t2da.serve.observation_decoder import ObservationDecoder
from t2da.serve.openpi import OpenpiService
from t2da.serve.playground import STATIC_DIRECTORY, create_playground_router
from t2da.serve.rollout_view import load_rollout_function, select_view
from t2da.serve.routes import create_control_router, create_description
from t2da.serve.settings import Access, Limits
from t2da.serve.work_queue import WorkQueue
from t2da.serve.worker import WorkerProcess

DEFAULT_EPISODE_MEMORY_BYTES = 2**30  # of all episodes together, unless `Limits.episodes` is given
DEFAULT_CAMERA_BYTES = 8 * 2**20  # added to the default `Limits.request_bytes` for each camera


def create_app(
    run: Path | str,
    *,
    suite: str | None = None,
    env: str | None = None,
    access: Access | None = None,
    limits: Limits | None = None,
    playground: bool = True,
    force: bool = False,
    default_prompt: str | None = None,
    renames: Mapping[str, str] | None = None,
) -> FastAPI:
    """Create an ASGI app for the agent in `run`. Episodes are held in memory, so use one server process.

    A flagged agent needs `force`. `default_prompt` is for WebSocket requests without a prompt. `renames` maps
    the observation keys of clients to the agent's.
    """
    access = access or Access()
    player = Player(run, suite, env) if playground else None
    agent = player.agent if player else load(run)
    agent.metadata.raise_if_flagged(force)
    _ = agent.instruction_processor.encoder  # fail at startup if the text model is missing
    limits = _resolve_limits(limits or Limits(), agent)
    description, instructions = create_description(agent, limits), InstructionCache(agent, limits.readings)
    episodes, step_queue = EpisodeStore(limits), WorkQueue("pending steps", limits.steps)
    stem_renames = {strip_key_prefixes(key): name for key, name in (renames or {}).items()}
    decoder = ObservationDecoder(description.cameras, stem_renames, limits.frame_pixels)
    openpi = OpenpiService(
        agent, description.model_dump(), instructions, episodes, step_queue, decoder, default_prompt
    )
    rollout_queue = WorkQueue("pending rollouts", limits.rollouts)
    worker = WorkerProcess(partial(load_rollout_function, Path(run), suite, env), limits.rollout_seconds)

    @asynccontextmanager
    async def run_worker(_: FastAPI) -> AsyncIterator[None]:
        if player and select_view(player) != "chunk":
            worker.start()
        try:
            yield
        finally:
            worker.stop()

    app = FastAPI(
        title="t2da",
        summary="An agent that follows an instruction.",
        version=version("t2da"),
        lifespan=run_worker,
        responses=ERROR_RESPONSES,
        # AccessMiddleware checks the token. This only declares it in the OpenAPI schema.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if access.token else [],
        docs_url=None,  # both pages load scripts from a CDN
        redoc_url=None,
    )
    app.state.limits = limits
    add_error_handlers(app)
    app.add_middleware(AccessMiddleware, access, limits.request_bytes)
    app.router.add_websocket_route("/{path:path}", openpi.serve_connection)  # as in openpi, on any path
    app.include_router(
        create_control_router(agent, description, instructions, episodes, step_queue, rollout_queue, decoder)
    )
    if player:
        app.include_router(create_playground_router(player, instructions, rollout_queue, worker, decoder))
        app.mount("/page", StaticFiles(directory=STATIC_DIRECTORY))
    return app


def _resolve_limits(limits: Limits, agent: Agent) -> Limits:
    """Fit the limits that were not given to the agent."""
    episode_bytes = 2 * 4 * agent.spec.memory_size  # an actor has two float32 memories
    defaults = {
        "episodes": min(limits.episodes, max(DEFAULT_EPISODE_MEMORY_BYTES // max(episode_bytes, 1), 1)),
        "request_bytes": limits.request_bytes + DEFAULT_CAMERA_BYTES * len(agent.signals.images),
    }
    return limits.model_copy(update={k: v for k, v in defaults.items() if k not in limits.model_fields_set})
