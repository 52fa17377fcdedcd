"""The server under load, on the default Point-Robot agent."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import msgpack
import psutil
from websockets.asyncio.client import connect

from benchmarks.markdown import format_table
from benchmarks.speed.commands import INSTRUCTION, get_demo_run
from benchmarks.speed.formatting import format_duration, format_memory
from benchmarks.speed.runner import BenchmarkRunner, Json

ONE_THREAD = False
CLIENTS, STEPS, ABANDONED, IDLE_SECONDS = 32, 100, 10_000, 2
START, STEP = {"instruction": INSTRUCTION, "force": True}, {"observation": [0.1, 0.1]}

Post = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]


@contextmanager
def start_server(runner: BenchmarkRunner, run: Path) -> Iterator[tuple[int, psutil.Process]]:
    limits = "--limit", f"idle_seconds={IDLE_SECONDS}", "--limit", f"episodes={ABANDONED}"
    with runner.start_process(["t2da", "serve", run, "--port", "0", "--no-playground", *limits]) as process:
        try:
            url = process.stdout.readline().split()[2]
            yield int(url.rpartition(":")[2]), psutil.Process(process.pid)
        finally:
            process.terminate()


def run_concurrently(run_client: Callable[[], Awaitable[None]], count: int) -> None:
    async def gather_clients() -> None:
        await asyncio.gather(*(run_client() for _ in range(count)))

    asyncio.run(gather_clients())


def run_clients(port: int, count: int, client: Callable[[Post], Awaitable[None]]) -> None:
    """Bare HTTP on one connection each: an HTTP library would cost more than the server does."""

    async def run_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)

        async def post_json(path: str, content: dict[str, Any]) -> dict[str, Any]:
            body = json.dumps(content)
            headers = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
            writer.write(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
            head = await reader.readuntil(b"\r\n\r\n")
            response = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            if not head.startswith(b"HTTP/1.1 2"):
                raise RuntimeError(response.decode())
            return json.loads(response)

        await client(post_json)
        writer.close()

    run_concurrently(run_client, count)


def summarize_latency(protocol: str, clients: int, seconds: Sequence[float]) -> dict[str, Any]:
    tail = quantiles(seconds, n=100)[-1]
    return {"protocol": protocol, "clients": clients, "median": median(seconds), "tail": tail}


def measure_http_latency(port: int, clients: int) -> dict[str, Any]:
    seconds: list[float] = []

    async def run_episode(post: Post) -> None:
        episode = (await post("/episodes", START))["episode"]
        for _ in range(STEPS):
            started = time.perf_counter()
            await post(f"/episodes/{episode}/act", STEP)
            seconds.append(time.perf_counter() - started)

    run_clients(port, clients, run_episode)
    return summarize_latency("HTTP", clients, seconds)


def measure_websocket_latency(port: int, clients: int) -> dict[str, Any]:
    """A request as openpi's client sends it. Each client's first request starts its episode."""
    state = {b"__ndarray__": True, b"data": bytes(8), b"dtype": "<f4", b"shape": [2]}
    request = msgpack.packb({"observation/state": state, "prompt": INSTRUCTION, "force": True})
    seconds: list[float] = []

    async def run_client() -> None:
        async with connect(f"ws://127.0.0.1:{port}", compression=None, proxy=None) as websocket:
            await websocket.recv()
            for step in range(STEPS + 1):
                started = time.perf_counter()
                await websocket.send(request)
                if isinstance(reply := await websocket.recv(), str):
                    raise RuntimeError(reply)
                if step:
                    seconds.append(time.perf_counter() - started)

    run_concurrently(run_client, clients)
    return summarize_latency("WebSocket", clients, seconds)


def run_benchmark(runner: BenchmarkRunner) -> Json:
    run, to_abandon = get_demo_run(runner), iter(range(runner.limit_count(ABANDONED)))

    async def abandon_episodes(post: Post) -> None:
        for _ in to_abandon:
            await post(f"/episodes/{(await post('/episodes', START))['episode']}/act", STEP)

    started = time.perf_counter()
    with start_server(runner, run) as (port, process):
        start = time.perf_counter() - started
        measure_http_latency(port, 1)  # warms up
        latencies = [
            measure_latency(port, clients)
            for measure_latency in (measure_http_latency, measure_websocket_latency)
            for clients in (1, CLIENTS)
        ]
        before = process.memory_info().rss / 1e6
        run_clients(port, 4, abandon_episodes)
        return {
            "start": start,
            "latencies": latencies,
            "megabytes": [before, process.memory_info().rss / 1e6],
        }


def format_tables(results: Json) -> Sequence[str]:
    before, after = map(format_memory, results["megabytes"])
    rows = [
        ("`t2da serve`, until it listens", format_duration(results["start"])),
        *(
            (
                f"A step over {latency['protocol']}, {latency['clients']} at once",
                f"median {format_duration(latency['median'])}, "
                f"99th percentile {format_duration(latency['tail'])}",
            )
            for latency in results["latencies"]
        ),
        (f"Memory, {ABANDONED:,} abandoned episodes", f"{before} before, {after} after"),
    ]
    return [format_table(("Measure", "Result"), rows)]
