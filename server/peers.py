"""Communication between the HTTP processes of one server, over Unix sockets."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.reload import ReloadResult
from logitgate.server.metrics import (
    ENGINE_REPORTED_METRIC,
    Metrics,
    merge_families,
    render_exposition,
)

POLL_SECONDS = 0.1
_METRICS_COMMAND = b"metrics\n"
_RELOAD_COMMAND = b"reload\n"


def mark_engine_exit(socket_directory: Path, engine_name: str) -> None:
    """Tell the HTTP processes of an exit that only their parent process can observe."""
    _get_exit_marker(socket_directory, engine_name).touch()


class PeerFrontends:
    """All HTTP processes of a server, including this one, which scrapes and reloads reach."""

    def __init__(self, socket_directory: Path, index: int, count: int) -> None:
        self._socket_directory = socket_directory
        self._socket_paths = [socket_directory / f"{number}.sock" for number in range(count)]
        self._socket_path = self._socket_paths[index]

    async def join_peers(
        self, metrics: Metrics, reload_process: Callable[[], Awaitable[ReloadResult]]
    ) -> None:
        """Listen for commands, and return once every process does, so all become ready together."""

        async def handle_command(
            reader: asyncio.StreamReader, writer: asyncio.StreamWriter
        ) -> None:
            with closing(writer):
                if await reader.readline() == _METRICS_COMMAND:
                    writer.write(render_exposition(metrics.collect()))
                    return
                try:
                    reply = (await reload_process()).model_dump_json()
                except RequestError as error:
                    reply = json.dumps({"error": str(error)})
                writer.write(reply.encode())

        self._server = await asyncio.start_unix_server(handle_command, self._socket_path)
        while not all(path.exists() for path in self._socket_paths):
            await asyncio.sleep(POLL_SECONDS)

    async def collect_metrics(self) -> list[Metric]:
        texts = await self._broadcast_command(_METRICS_COMMAND)
        return await asyncio.to_thread(combine_process_metrics, texts)

    async def reload_config(self) -> ReloadResult:
        """Return once every process has reloaded. Raise if any of them refused the config."""
        replies = [json.loads(text) for text in await self._broadcast_command(_RELOAD_COMMAND)]
        if errors := [reply["error"] for reply in replies if "error" in reply]:
            raise RequestError("reload_rejected", errors[0])
        # Each process also polls the files, so some may have applied a change already.
        changed = dict.fromkeys(key for reply in replies for key in reply["changed"])
        return ReloadResult.model_validate(replies[0] | {"changed": list(changed)})

    def has_engine_exited(self, engine_name: str) -> bool:
        return _get_exit_marker(self._socket_directory, engine_name).exists()

    async def _broadcast_command(self, command: bytes) -> list[str]:
        try:
            return await asyncio.gather(*(_send_command(p, command) for p in self._socket_paths))
        except OSError as error:
            message = "Not all of the server's processes are up."
            raise RequestError("not_ready", message, 5) from error


def _get_exit_marker(socket_directory: Path, engine_name: str) -> Path:
    return socket_directory / f"{engine_name}.exited"


async def _send_command(socket_path: Path, command: bytes) -> str:
    reader, writer = await asyncio.open_unix_connection(socket_path)
    with closing(writer):
        writer.write(command)
        reply = await reader.read()
        if not reply:
            raise ConnectionResetError(socket_path)
        return reply.decode()


def combine_process_metrics(texts: Sequence[str]) -> list[Metric]:
    """Add a `process` label to each sample, except to engine gauges, which are server-wide."""
    processes = [list(text_string_to_metric_families(text)) for text in texts]
    reports = sorted(
        (sample.value, -index, _get_engine_key(sample))
        for index, families in enumerate(processes)
        for family in families
        if family.name == ENGINE_REPORTED_METRIC
        for sample in family.samples
    )
    # An engine reports its load to one process at a time, so the latest report is used.
    latest = {engine: -index for _, index, engine in reports}

    def label_families() -> Iterator[Metric]:
        for index, families in enumerate(processes):
            for family in families:
                if family.type == "gauge" and family.name.startswith("vllm:"):
                    samples = [
                        s for s in family.samples if latest.get(_get_engine_key(s), 0) == index
                    ]
                else:
                    process_label = {"process": str(index)}
                    samples = [s._replace(labels=s.labels | process_label) for s in family.samples]
                family.samples = samples
                yield family

    return list(merge_families(label_families()))


def _get_engine_key(sample: Sample) -> tuple[str, str]:
    return sample.labels.get("model_name", ""), sample.labels.get("engine", "")
