"""Two torchrun agents that meet by rendezvous, each started by launch/multi_node.sh."""

import socket
import time
from contextlib import ExitStack

from torchrun import ROOT, Process, environment, free_port, worker_command


def wait_until(condition, what, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


class Cluster(ExitStack):
    """`agents[0]` hosts the rendezvous."""

    def __init__(self, device, ranks_per_node, *arguments, **variables):
        super().__init__()
        self._port = free_port()
        script = ROOT / "launch/multi_node.sh"
        self._command = [script, "--local-addr", "127.0.0.1", *worker_command(device, *arguments)]
        job = {"NODES": "2", "RANKS_PER_NODE": str(ranks_per_node), "MAX_RESTARTS": "0"}
        job["RENDEZVOUS"] = f"127.0.0.1:{self._port}"
        self._variables = environment(device, **job | variables)
        self.agents = []

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self)
            self.start_agent()
            wait_until(self._is_listening, "the rendezvous host")
            self.start_agent()
            on_failure.pop_all()
        return self

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def start_agent(self):
        self.agents.append(self.enter_context(Process(self._command, self._variables)))

    def kill_last_agent(self):
        self.agents.pop().kill()

    def succeed(self):
        return "\n".join(agent.succeed() for agent in self.agents)
