"""The control API: start an episode, act, change the instruction, end it."""

from collections.abc import Callable
from typing import Annotated, Literal

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, FailFast, Field, SkipValidation

from t2da.agent import Agent
from t2da.serve.episode_store import EpisodeStore
from t2da.serve.instruction_cache import InstructionCache, InterpretationView, Seed, Sentence, StrictBody
from t2da.serve.observation_decoder import ObservationDecoder, flatten_entries
from t2da.serve.settings import Limits
from t2da.serve.work_queue import WorkQueue

type Array = float | list[Array]
type Entry = Array | str | dict[str, Entry]  # text is valid for a camera, or a key that the agent ignores
# Pydantic would take seconds on a frame's nested lists, so `flatten_entries` and the actor check the entries.
Values = Annotated[list[float], FailFast()] | dict[str, SkipValidation[Entry]]


class Order(Sentence):
    force: bool = Field(False, description="Act even on an instruction that would be refused.")


class Start(Order):
    seed: Seed = 0


class Started(BaseModel):
    episode: str
    interpretation: InterpretationView
    refusal: str | None = Field(description="The reason that `force` overrode, if any.")


class Step(StrictBody):
    observation: Values = Field(
        description="In the order of the agent's `observations`, or by name. With `cameras`, by name: each "
        "frame is a base64 PNG or JPEG file, or (height, width, 3) nested arrays of integers from 0 to 255."
    )
    reward: float | None = Field(None, description="The last step's reward, for an agent that needs rewards.")
    applied: Values | None = Field(None, description="The action applied in the last step, if overridden.")


class Action(BaseModel):
    action: list[int | float] = Field(description="Integers if every action is categorical.")
    outside: bool = Field(description="Whether the observation lies outside the training data's range.")


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    episodes: int
    rollouts: int


class About(BaseModel):
    policy: str
    observations: tuple[str, ...]
    cameras: dict[str, tuple[int, int]] = Field(
        description="The height and width that frames are resized to."
    )
    actions: tuple[str, ...]
    action_low: list[float]
    action_high: list[float]
    categories: dict[str, tuple[float, ...]] = Field(description="The codes of each categorical feature.")
    period: float | None = Field(description="Seconds between steps, where the data says.")
    needs_rewards: bool
    training_tasks: int
    limits: Limits


def create_description(agent: Agent, limits: Limits) -> About:
    low, high = agent.action_bounds
    return About(
        policy=agent.metadata.policy,
        observations=agent.signals.observations,
        cameras=dict(agent.signals.images),
        actions=agent.signals.actions,
        action_low=low.tolist(),
        action_high=high.tolist(),
        categories=dict(agent.signals.categories),
        period=agent.signals.period,
        needs_rewards=agent.needs_rewards,
        training_tasks=len(agent.metadata.instructions),
        limits=limits,
    )


def create_control_router(
    agent: Agent,
    description: About,
    instructions: InstructionCache,
    episodes: EpisodeStore,
    step_queue: WorkQueue,
    rollout_queue: WorkQueue,
    decoder: ObservationDecoder,
) -> APIRouter:
    router = APIRouter()

    def apply_step[R](method: Callable[..., R], body: Step) -> R:
        applied = flatten_entries(body.applied) if isinstance(body.applied, dict) else body.applied
        return method(decoder.decode_observation(body.observation), body.reward, applied=applied)

    @router.get("/health", name="health")
    async def get_health() -> Health:
        """Never waits for a work queue."""
        return Health(episodes=len(episodes), rollouts=rollout_queue.pending_count)

    @router.get("/healthz", include_in_schema=False)
    async def get_openpi_health() -> PlainTextResponse:
        return PlainTextResponse("OK\n")

    @router.get("/agent")
    async def describe_agent() -> About:
        """The feature names, the cameras, the action bounds and this server's limits."""
        return description

    @router.post("/interpret")
    async def interpret_instruction(body: Sentence) -> InterpretationView:
        """What an episode would follow, without starting one. It refuses as `POST /episodes` does."""
        interpretation = await instructions.get_interpretation(body.instruction)
        interpretation.raise_if_refused()
        return InterpretationView.model_validate(interpretation)

    @router.post("/episodes", status_code=201)
    async def start_episode(body: Start) -> Started:
        """An actor with an empty memory and its own random generator."""
        episodes.check_capacity()
        interpretation = await instructions.get_interpretation(body.instruction)
        if not body.force:
            interpretation.raise_if_refused()
        actor = agent.create_actor(interpretation.embedding, body.seed)
        view = InterpretationView.model_validate(interpretation)
        return Started(
            episode=episodes.add_actor(actor), interpretation=view, refusal=interpretation.refusal_reason
        )

    @router.post("/episodes/{episode}/act", name="act")
    async def select_action(episode: str, body: Step) -> Action:
        """The next action, in the data's own units. A request that fails leaves the episode as it was."""
        with episodes.acquire_actor(episode) as actor:
            action = await step_queue.run_job(apply_step, actor.act, body)
            return Action(action=action.reshape(-1).tolist(), outside=bool(actor.outside))

    @router.put("/episodes/{episode}/instruction", status_code=204)
    async def change_instruction(episode: str, body: Order) -> None:
        """Replace the instruction and clear the history. A refused instruction changes nothing."""
        with episodes.acquire_actor(episode) as actor:
            await instructions.queue.run_job(actor.instruct, body.instruction, force=body.force)

    @router.post("/episodes/{episode}/finish", status_code=204)
    async def finish_episode(episode: str, body: Step) -> None:
        """Record the last transition, for an agent that keeps its memory across episodes."""
        with episodes.acquire_actor(episode) as actor:
            await step_queue.run_job(apply_step, actor.finish, body)

    @router.post("/episodes/{episode}/reset", status_code=204)
    async def reset_episode(episode: str) -> None:
        """Start a new episode with the same instruction."""
        with episodes.acquire_actor(episode) as actor:
            actor.reset()

    @router.delete("/episodes/{episode}", status_code=204)
    async def end_episode(episode: str) -> None:
        """Delete the episode."""
        episodes.pop_actor(episode)

    return router
