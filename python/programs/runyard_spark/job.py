"""What the job and its agent have said, by way of variables."""

from __future__ import annotations

import ipaddress
import json
import os
import socket
from dataclasses import dataclass

CONF_VARIABLE = "RUNYARD_SPARK_CONF_"
# What a JVM takes beside its heap, by Spark's own rule for YARN and Kubernetes.
MIN_OVERHEAD, OVERHEAD_FACTOR = 384 << 20, 0.1


@dataclass(frozen=True)
class Application:
    entry_file: str
    entry_class: str
    py_files: list[str]
    jars: list[str]
    files: list[str]
    archives: list[str]
    executors: int
    executor_cores: int
    executor_memory: int
    driver_memory: int
    is_dynamic: bool
    conf: dict[str, str]
    # Those of `conf` that hold one of the workspace's secrets.
    secret_keys: list[str]


@dataclass(frozen=True)
class Node:
    rank: int
    count: int
    memory: int
    # As Spark writes them: an IPv6 address has brackets.
    host: str
    master_host: str
    master_port: int
    secret: str

    @property
    def master_url(self) -> str:
        return f"spark://{self.master_host}:{self.master_port}"


def read_application() -> Application:
    settings = [os.environ.pop(name).partition("=") for name in list(os.environ) if name.startswith(CONF_VARIABLE)]
    return Application(**json.loads(os.environ.pop("RUNYARD_SPARK")), conf={key: value for key, _, value in settings})


def read_node() -> Node:
    contacts = [contact.rpartition(":") for contact in os.environ["RUNYARD_SPARK_NODES"].split(",")]
    hosts, rank = [host for host, _, _ in contacts], int(os.environ["RUNYARD_SPARK_RANK"])
    hosts = _reachable(hosts) if len(hosts) > 1 else ["127.0.0.1"]
    memory, secret = int(os.environ["RUNYARD_SPARK_MEMORY"]), os.environ.pop("RUNYARD_SPARK_SECRET")
    return Node(rank, len(hosts), memory, hosts[rank], hosts[0], int(contacts[0][2]), secret)


def _reachable(hosts: list[str]) -> list[str]:
    """Nodes on the scheduler's machine know it as loopback, but Spark tells other machines to call what it binds."""
    addresses = [ipaddress.ip_address(host.strip("[]")) for host in hosts]
    remote = next((address for address in addresses if not address.is_loopback), None)
    if remote is None or not any(address.is_loopback for address in addresses):
        return hosts
    with socket.socket(socket.AF_INET6 if remote.version == 6 else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        # This only chooses a route, and sends nothing.
        probe.connect((str(remote), 9))
        own = f"[{probe.getsockname()[0]}]" if remote.version == 6 else probe.getsockname()[0]
    return [own if address.is_loopback else host for host, address in zip(hosts, addresses)]


def executors_on(rank: int, application: Application, node: Node) -> int:
    """They are dealt out so that the driver's node gets the fewest, and as far as a node like this one has memory."""
    share, extra = divmod(application.executors, node.count)
    free = node.memory - (_with_overhead(application.driver_memory) if rank == 0 else 0)
    return max(1, min(share + (rank >= node.count - extra), free // _with_overhead(application.executor_memory)))


def _with_overhead(heap: int) -> int:
    return heap + max(MIN_OVERHEAD, int(heap * OVERHEAD_FACTOR))
