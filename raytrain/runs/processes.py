"""Identifies a process, so that its death shows at once on its own machine."""

import contextlib
import os
import socket

import psutil

from raytrain.storage.records import Record


class Process(Record):
    """Identifies a process, so that its death shows at once on its own machine."""

    machine: str
    pid: int

    @classmethod
    def current(cls) -> "Process":
        return cls(machine=_machine(), pid=os.getpid())

    def is_known_dead(self) -> bool:
        if self.machine != _machine():
            return False
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
        except psutil.Error:
            return False


def _machine() -> str:
    """Names this machine's space of process ids. Containers and cloned machines may share a host name."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        parts += [boot.read().strip(), os.readlink("/proc/self/ns/pid")]
    return " ".join(parts)
