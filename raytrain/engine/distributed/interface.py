"""Chooses gloo's network interface.

By itself gloo listens where the host's name resolves to. Debian and Ubuntu make that 127.0.1.1, and a host with several
interfaces may name one that the others cannot reach.
"""

import os
import socket

import psutil


def use_interface_towards(host: str) -> None:
    """Has gloo use the interface by which this machine reaches `host`, unless the user has chosen one.

    `host` is another machine, or the address by which the others know this one. Its own name may give the loopback.
    """
    family, _, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # This sends nothing, and only looks up the route.
        source = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == source for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
