"""Two nodes, each a network namespace with its own address, and a link that can be slowed or cut.

A thread carries the packets between two TUN devices, as a kernel may lack netem.
"""

import fcntl
import os
import select
import shutil
import struct
import subprocess
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress

import pytest

ADDRESSES = "10.77.0.1", "10.77.0.2"
_SET_INTERFACE, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        self.delay, self.is_cut, self.packets, self._is_over = 0, False, 0, False
        self.names = [f"sn{os.getpid()}n{node}" for node in range(2)]

    def __enter__(self):
        if not shutil.which("ip"):
            pytest.skip("needs iproute2")
        try:
            self._ends = [*map(self._add_node, self.names, ADDRESSES)]
        except (OSError, subprocess.CalledProcessError) as error:
            self.close()
            pytest.skip(f"network namespaces are not allowed: {getattr(error, 'stderr', error)}")
        thread = threading.Thread(target=self._carry)
        thread.start()
        self.callback(thread.join)
        self.callback(setattr, self, "_is_over", True)
        return self

    def _add_node(self, name, address):
        _ip("netns", "add", name)
        self.callback(_ip, "netns", "delete", name)
        end = os.open("/dev/net/tun", os.O_RDWR)
        self.callback(os.close, end)
        fcntl.ioctl(end, _SET_INTERFACE, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
        _ip("link", "set", name, "netns", name)
        _ip("-n", name, "address", "add", f"{address}/24", "dev", name)
        _ip("-n", name, "link", "set", name, "mtu", "60000", "up")
        _ip("-n", name, "link", "set", "lo", "up")
        return end

    def _carry(self):
        under_way = deque()
        while not self._is_over:
            wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else 0.1
            for end in select.select(self._ends, [], [], wait)[0]:
                other = self._ends[end == self._ends[0]]
                under_way.append((time.monotonic() + self.delay, other, os.read(end, 65536)))
            while under_way and under_way[0][0] <= time.monotonic():
                _, end, packet = under_way.popleft()
                with suppress(OSError):
                    self.packets += not self.is_cut and bool(os.write(end, packet))

    def on(self, node, command):
        """The command for that node. Neither has the address that the host's name stands for."""
        name = self.names[node]
        return ["ip", "netns", "exec", name, "env", f"GLOO_SOCKET_IFNAME={name}", *command]
