"""The playground's routes. A request may name its task, which is never inferred from the instruction."""

from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from random import Random

import numpy as np
from fastapi import APIRouter, Request
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field, FiniteFloat

from t2da.agent import Agent
from t2da.data.tasks import Task
from t2da.errors import make_unknown_name_error
from t2da.pipeline.playing import Player
from t2da.serve.errors import Problem
from t2da.serve.instruction_cache import InstructionCache, InterpretationView, Seed, Sentence
from t2da.serve.observation_decoder import ObservationDecoder
from t2da.serve.rollout_view import Scene, View, compute_chunk_view, select_view
from t2da.serve.routes import Values
from t2da.serve.work_queue import WorkQueue, cancel_on_disconnect
from t2da.serve.worker import WorkerProcess
from t2da.suites import Suite

STATIC_DIRECTORY = Path(__file__).with_name("page")
MAX_TASKS = 1000  # on the map, and in the menu
MAX_RANGE_SAMPLES = 200  # training instructions interpreted at startup
MAX_EXAMPLES, MAX_EXAMPLE_CANDIDATES = 4, 24
PARAPHRASE_SAMPLES, MAX_PARAPHRASE_LENGTH = 8, 72
UNRELATED_INSTRUCTION = "Make me a sandwich"


class Example(BaseModel):
    instruction: str
    task: str | None = None  # the task that it was written for


class Place(BaseModel):
    instruction: str
    point: tuple[float, float]


class Placed(Place):
    refusal: str | None
    interpretation: InterpretationView | None = Field(description="Null if the instruction is refused.")
    nearest: list[Place]


class KnownTask(BaseModel):
    name: str
    split: str
    instruction: str


class Overview(BaseModel):
    simulator: str | None
    view: View
    axes: list[str] = Field(description="The observations along a path's two axes.")
    extent: list[tuple[float, float]] = Field(description="The data's range along a path's two axes.")
    default_state: list[float] = Field(description="The data's mean, or a categorical feature's first code.")
    value_ranges: dict[str, tuple[float, float]] = Field(description="Of the training instructions' values.")
    examples: list[Example]
    map: list[Place]
    tasks: list[KnownTask]
    params: list[str] = Field(description="The parameters that a rollout may set.")


class Play(Sentence):
    task: str | None = Field(None, description="Score the episode as this task of the run.")
    params: dict[str, FiniteFloat] = Field({}, description="Score it with these environment parameters.")
    seed: Seed = 0


class ChunkRequest(Sentence):
    observation: Values = Field(description="As for `POST /episodes/{episode}/act`.")
    seed: Seed = 0


class TaskProjection:
    """Projects onto two principal axes of (tasks, D) embeddings. With D <= 2, the axes are unchanged."""

    def __init__(self, embeddings: np.ndarray) -> None:
        self.mean, size = embeddings.mean(0), embeddings.shape[1]
        axes = np.eye(size) if size <= 2 else np.linalg.svd(embeddings - self.mean, full_matrices=False).Vh
        self.axes = np.zeros((2, size))
        self.axes[: len(axes)] = axes[:2]

    def project_embedding(self, embedding: np.ndarray) -> tuple[float, float]:
        x, y = self.axes @ (embedding - self.mean)
        return float(x), float(y)


def create_playground_router(
    player: Player,
    instructions: InstructionCache,
    rollout_queue: WorkQueue,
    worker: WorkerProcess,
    decoder: ObservationDecoder,
) -> APIRouter:
    router, agent, simulator = APIRouter(), player.agent, player.simulator
    embeddings = agent.instruction_processor.task_embeddings.numpy()
    normalizer, projection = agent.inference_model.normalizer, TaskProjection(embeddings)
    training_points = {
        instruction: Place(instruction=instruction, point=projection.project_embedding(embedding))
        for instruction, embedding in zip(agent.metadata.instructions, embeddings, strict=True)
    }
    axes = (simulator and simulator.evaluation_spec.path_axes) or ()
    categories = dict(agent.signals.categories)
    overview = Overview(
        simulator=simulator.name if simulator else None,
        view=select_view(player),
        axes=[agent.signals.observations[index] for index in axes],
        extent=[(normalizer.observation_low[i].item(), normalizer.observation_high[i].item()) for i in axes],
        default_state=[
            categories[name][0] if name in categories else mean
            for name, mean in zip(
                agent.signals.observations, normalizer.observation_mean.tolist(), strict=True
            )
        ],
        value_ranges=_compute_value_ranges(agent),
        examples=_select_examples(player),
        map=list(training_points.values())[:MAX_TASKS],
        tasks=[
            KnownTask(name=task.name, split=task.split, instruction=task.instruction)
            for task in _sort_tasks(player)[:MAX_TASKS]
            if simulator  # only an environment can score a task
        ],
        params=_list_settable_params(player),
    )

    @router.get("/", include_in_schema=False)
    async def get_page() -> FileResponse:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    @router.get("/playground")
    async def describe_playground() -> Overview:
        """The examples, the run's tasks, and the map of its training tasks."""
        return overview

    @router.post("/playground/interpret", name="interpret")
    async def project_instruction(body: Sentence) -> Placed:
        """An instruction's position on the map, and its interpretation or the reason for its refusal."""
        interpretation = await instructions.get_interpretation(body.instruction)
        view = InterpretationView.model_validate(interpretation)
        return Placed(
            instruction=body.instruction,
            point=projection.project_embedding(interpretation.embedding),
            refusal=interpretation.refusal_reason,
            interpretation=None if interpretation.refusal_reason else view,
            nearest=[training_points[instruction] for instruction in interpretation.nearest],
        )

    @router.post("/playground/chunk")
    async def predict_chunk(body: ChunkRequest) -> Scene:
        """The actions that the agent predicts from one observation, at the start of an episode."""
        interpretation = await instructions.get_interpretation(body.instruction)
        interpretation.raise_if_refused()
        actor = agent.create_actor(interpretation.embedding, body.seed)
        return await rollout_queue.run_job(
            lambda: compute_chunk_view(
                actor, decoder.decode_observation(body.observation), agent.signals.actions
            )
        )

    unavailable = {"model": Problem, "description": "The environment failed or timed out."}

    @router.post("/playground/rollout", name="roll_out", responses={503: unavailable})
    async def run_rollout(body: Play, request: Request) -> Scene:
        """One whole episode in the run's environment. Closing the connection cancels it."""
        for key in body.params.keys() - set(overview.params):
            raise make_unknown_name_error("parameter", key, overview.params or ["none"])
        strings = {key: str(value).removesuffix(".0") for key, value in body.params.items()}
        params = player.get_task_params(body.task, strings)
        (await instructions.get_interpretation(body.instruction)).raise_if_refused()
        with cancel_on_disconnect(request) as canceled:
            return await rollout_queue.run_job(worker.run_job, canceled, body.instruction, params, body.seed)

    return router


def _list_settable_params(player: Player) -> list[str]:
    """Only the tasks' numeric parameters. Any other keyword could make an environment open a file."""
    if isinstance(player.simulator, Suite):
        tables = [player.simulator.get_default_params()]
    else:
        tables = [task.params for task in player.tasks.values() if player.simulator]
    numeric = (key for params in tables for key, value in params.items() if type(value) in (int, float))
    return list(dict.fromkeys(numeric))


def _compute_value_ranges(agent: Agent) -> dict[str, tuple[float, float]]:
    texts, values = agent.metadata.instructions, dict[str, list[float]]()
    for result in agent.instruction_processor.interpret(texts[:: len(texts) // MAX_RANGE_SAMPLES + 1]):
        for name, value in result.values.items():
            values.setdefault(name, []).append(value)
    return {name: (min(samples), max(samples)) for name, samples in values.items() if len(set(samples)) > 1}


def _select_examples(player: Player) -> list[Example]:
    """Accepted instructions, regardless of their return, and one that demonstrates a refusal."""
    candidates = dict[str, Example]()
    for example in islice(_generate_examples(player), MAX_EXAMPLE_CANDIDATES):
        candidates.setdefault(example.instruction, example)  # the first has the task
    examples = [*candidates.values(), Example(instruction=UNRELATED_INSTRUCTION)]
    *results, unrelated = player.agent.instruction_processor.interpret([e.instruction for e in examples])
    accepted = [e for e, result in zip(examples, results, strict=False) if not result.refusal_reason]
    return accepted[:MAX_EXAMPLES] + (examples[-1:] if unrelated.refusal_reason else [])


def _generate_examples(player: Player) -> Iterator[Example]:
    """A suite's instructions share one template, so all but the first are paraphrases."""
    suite, rng = player.simulator, Random(0)
    generator = suite.instruction_generator if isinstance(suite, Suite) else None
    families = cycle(generator.families.get("train", ()) if generator else ())
    for index, task in enumerate(_sort_tasks(player)):
        text = task.instruction
        if index and generator and task.params and (family := next(families, None)):
            texts = [generator.write_paraphrase(task.params, family, rng) for _ in range(PARAPHRASE_SAMPLES)]
            text = min(texts, key=len)
        if text == task.instruction or len(text) <= MAX_PARAPHRASE_LENGTH:
            yield Example(instruction=text, task=task.name if suite else None)
    yield from (Example(instruction=text) for text in player.agent.metadata.instructions)


def _sort_tasks(player: Player) -> list[Task]:
    """Held-out tasks first."""
    return sorted(player.tasks.values(), key=lambda task: task.split == "train")
