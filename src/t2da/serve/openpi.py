"""openpi's WebSocket protocol: a map of observations in, a chunk of actions out."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException
from starlette.websockets import WebSocket, WebSocketDisconnect

from t2da.agent import Actor, Agent
from t2da.errors import UserError
from t2da.instructions import MAX_INSTRUCTION_CHARACTERS
from t2da.serve.episode_store import EpisodeStore
from t2da.serve.errors import describe_error, make_error_response
from t2da.serve.instruction_cache import InstructionCache
from t2da.serve.msgpack_codec import decode_message, encode_message
from t2da.serve.observation_decoder import ObservationDecoder, flatten_entries
from t2da.serve.work_queue import WorkQueue

logger = logging.getLogger("uvicorn.error")


@dataclass
class ConnectionState:
    episode_id: str = ""  # empty until a request succeeds
    prompt: str = ""


class OpenpiService:
    """A connection has at most one episode, which is in the same store as those of the HTTP API."""

    def __init__(
        self,
        agent: Agent,
        metadata: dict[str, Any],
        instructions: InstructionCache,
        episodes: EpisodeStore,
        step_queue: WorkQueue,
        decoder: ObservationDecoder,
        default_prompt: str | None,
    ) -> None:
        self._agent, self._instructions, self._episodes = agent, instructions, episodes
        self._step_queue, self._decoder = step_queue, decoder
        self._default_prompt = _resolve_default_prompt(agent, default_prompt)
        self._action_horizon = get_action_horizon(agent)
        additions = {
            "action_horizon": self._action_horizon,
            "replan_interval": min(agent.replan_interval, self._action_horizon),
            "default_prompt": self._default_prompt,
        }
        self._metadata = encode_message(metadata | additions)

    async def serve_connection(self, websocket: WebSocket) -> None:
        """A text message reports an error. The connection then stays open, and its episode is unchanged."""
        try:
            self._episodes.check_capacity()
        except HTTPException as error:
            return await websocket.send_denial_response(make_error_response(error))
        state = ConnectionState()
        try:
            with suppress(WebSocketDisconnect):
                await websocket.accept()
                await websocket.send_bytes(self._metadata)
                while (message := await websocket.receive())["type"] == "websocket.receive":
                    reply = await self._create_reply(state, message.get("bytes"))
                    await (
                        websocket.send_text(reply) if isinstance(reply, str) else websocket.send_bytes(reply)
                    )
        finally:
            self._episodes.discard_actor(state.episode_id)

    async def _create_reply(self, state: ConnectionState, payload: bytes | None) -> bytes | str:
        try:
            if payload is None:
                raise UserError("A request must be a binary msgpack message, not text.")
            return encode_message(await self._handle_request(state, decode_message(payload)))
        except Exception as error:
            if not isinstance(error, UserError | HTTPException):
                logger.exception("A WebSocket request failed.")
            problem = describe_error(error)[1]
            nearest = ["Nearest training instructions:", *problem.nearest] if problem.nearest else []
            return "\n".join([problem.detail, *nearest])

    async def _handle_request(self, state: ConnectionState, request: dict[str, Any]) -> dict[str, Any]:
        prompt = self._parse_prompt(request.pop("prompt", None))
        reset, force = _pop_flag(request, "reset"), _pop_flag(request, "force")
        if prompt == state.prompt and not reset and state.episode_id in self._episodes:
            with self._episodes.acquire_actor(state.episode_id) as actor:
                return await self._step_queue.run_job(self._run_step, actor, request)
        interpretation = await self._instructions.get_interpretation(prompt)
        if not force:
            interpretation.raise_if_refused()
        actor = self._agent.create_actor(interpretation.embedding, 0)
        reply = await self._step_queue.run_job(self._run_step, actor, request)
        self._episodes.discard_actor(state.episode_id)
        state.episode_id, state.prompt = self._episodes.add_actor(actor), prompt
        return reply

    def _run_step(self, actor: Actor, request: dict[str, Any]) -> dict[str, Any]:
        start_time = time.perf_counter()
        reward, applied = request.pop("reward", None), request.pop("applied", None)
        observation = self._decoder.decode_observation(request)
        if self._action_horizon > 1:
            actor.reset()  # the observations since the last request are unknown, so a history would have gaps
            actions = actor.predict_chunk(observation)
        else:
            applied = flatten_entries(applied) if isinstance(applied, dict) else applied
            actions = actor.act(observation, reward, applied=applied)
        return {
            "actions": actions.reshape(self._action_horizon, -1),
            "outside": bool(actor.outside),
            "server_timing": {"infer_ms": 1000 * (time.perf_counter() - start_time)},
        }

    def _parse_prompt(self, prompt: Any) -> str:
        if isinstance(prompt, bytes):
            try:
                prompt = prompt.decode()
            except UnicodeDecodeError:
                raise UserError("`prompt` is bytes that are not valid UTF-8.") from None
        if not isinstance(prompt, str | None):
            raise UserError(f"`prompt` must be text, not {type(prompt).__name__}.")
        if not (prompt := prompt or self._default_prompt):
            raise UserError("The request has no `prompt`. Send one, or serve with --default-prompt TEXT.")
        if len(prompt) > MAX_INSTRUCTION_CHARACTERS:
            raise UserError(
                f"`prompt` has {len(prompt)} characters; the limit is {MAX_INSTRUCTION_CHARACTERS}."
            )
        return prompt


def get_action_horizon(agent: Agent) -> int:
    """The steps in a reply. A policy that counts steps or rewards must observe each step, so it gets one."""
    counts_steps = agent.metadata.policy_settings.get("condition") == "return"
    return 1 if agent.needs_rewards or counts_steps else agent.chunk_size


def _resolve_default_prompt(agent: Agent, prompt: str | None) -> str | None:
    """Raises at startup if `prompt` is refused. An agent with one task needs no prompt."""
    if prompt is not None:
        agent.interpret(prompt)
        return prompt
    instructions = agent.metadata.instructions
    return instructions[0] if len(set(instructions)) == 1 or not agent.metadata.language.enabled else None


def _pop_flag(request: dict[str, Any], key: str) -> bool:
    if not isinstance(flag := request.pop(key, False), bool):
        raise UserError(f"`{key}` must be true or false, not {type(flag).__name__}.")
    return flag
