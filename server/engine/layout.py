"""How an engine is spread over devices and nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Self


@dataclass(frozen=True)
class EngineLayout:
    """The parallelism that an engine's arguments describe."""

    workers: int
    """The tensor- and pipeline-parallel workers that share one copy of the model."""
    replicas: int
    """The number of data-parallel ranks."""
    devices: int
    """The number of devices on this node."""
    first_node: str
    """The address of node 0."""

    @classmethod
    def from_engine_args(cls, engine_args: Mapping[str, Any]) -> Self:
        def get_size(name: str) -> int:
            return int(engine_args.get(name, 1))

        workers = get_size("tensor_parallel_size") * get_size("pipeline_parallel_size")
        replicas, node_count = get_size("data_parallel_size"), get_size("nnodes")
        if node_count > 1:
            devices = workers * replicas // node_count
        else:
            devices = workers * int(engine_args.get("data_parallel_size_local", replicas))
        address = engine_args.get("data_parallel_address") or engine_args.get("master_addr")
        return cls(workers, replicas, devices, str(address or "127.0.0.1"))

    @property
    def is_multi_node(self) -> bool:
        """Whether some of its workers are on other nodes."""
        return self.devices < self.workers * self.replicas


@dataclass(frozen=True)
class FrontendInfo:
    """Identifies HTTP process `index` of a server's `count`."""

    index: int = 0
    count: int = 1
    sockets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The sockets of each shared engine, by the name of its first host."""
    supervisor: Connection | None = None
    """With several processes, the pipe on which this one asks for the reader's sockets."""
