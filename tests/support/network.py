"""Two nodes' networks: namespaces of the test's own, or loopback where it may not make them."""

import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class NetworkNode:
    address: str
    enter: tuple[str, ...] = ()
    """The command prefix that runs a program in this node's namespace."""


@contextmanager
def create_two_nodes():
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
        yield NetworkNode("127.0.0.1"), NetworkNode("127.0.0.1")
        return
    with ExitStack() as stack:
        holders = [stack.enter_context(_create_namespace()) for _ in range(2)]
        nodes = [
            NetworkNode(f"192.0.2.{number}", ("nsenter", f"--net=/proc/{pid}/ns/net"))
            for number, pid in enumerate(holders, 1)
        ]
        _run_ip(nodes[0], f"link add wire type veth peer name wire netns {holders[1]}")
        for node in nodes:
            for arguments in (
                f"address add {node.address}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                _run_ip(node, arguments)
        yield nodes


@contextmanager
def _create_namespace():
    """Yield the id of a process that keeps a new network namespace alive."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        while Path(f"/proc/{holder.pid}/ns/net").readlink() == Path("/proc/self/ns/net").readlink():
            time.sleep(0.01)
        yield holder.pid


def _run_ip(node, arguments):
    subprocess.run([*node.enter, "ip", *arguments.split()], check=True)
