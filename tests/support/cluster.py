"""Two torchrun agents that meet by rendezvous, each started by launch/multi_node.sh."""

import socket
import time
from contextlib import ExitStack

from network import ADDRESSES
from torchrun import ROOT, Process, environment, free_port, worker_command


def wait_until(condition, what, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


class Cluster(ExitStack):
    """Node 0 hosts the rendezvous. Without a `network`, both nodes are this machine."""

    def __init__(
        self, device, ranks_per_node, *arguments, network=None, is_fresh=False, **variables
    ):
        super().__init__()
        worker, job = worker_command(device, arguments, is_fresh)
        self._command = [ROOT / "launch/multi_node.sh", *worker]
        job |= {"NODES": "2", "RANKS_PER_NODE": str(ranks_per_node), "MAX_RESTARTS": "0"}
        job["RENDEZVOUS"] = f"{ADDRESSES[0] if network else '127.0.0.1'}:{free_port()}"
        self._variables, self._network = environment(device, **job | variables), network
        self.agents = []

    def __enter__(self):
        self.start_agent(0)
        if self._network is None:  # Whichever is first becomes the host.
            wait_until(self._is_listening, "the rendezvous host")
        self.start_agent(1)
        return self

    def _is_listening(self):
        host, port = self._variables["RENDEZVOUS"].split(":")
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    def start_agent(self, node):
        command = self._network.on(node, self._command) if self._network else self._command
        self.agents.append(self.enter_context(Process(command, self._variables)))

    def succeed(self):
        return "\n".join(agent.succeed() for agent in self.agents)
