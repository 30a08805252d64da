"""Hosts in Linux namespaces, each with its own address, name, processes and disk, on a bridge with no route out."""

import contextlib
import itertools
import random
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from tests.support.servers import kill_tree, require

# A host's first process. It ends when its standard input closes, and the kernel then ends the rest.
BOOT = """
set -e
name=$1 hosts=$2
shift 2
hostname "$name"
ip link set lo up
mount --bind "$hosts" /etc/hosts
for folder in /dev/shm "$@"; do mount -t tmpfs none "$folder"; done
echo up
read -r
"""


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, f"{command}: {result.stderr}"
    return result.stdout


def hardware_address(address):
    return "02:00:" + ":".join(f"{int(part):02x}" for part in address.split("."))


@dataclass(eq=False)
class Host:
    """As on Debian, its own name resolves to 127.0.1.1. Other hosts' names resolve to their addresses."""

    name: str
    address: str
    bridge: str
    port: str
    """Its cable's end at the bridge."""
    pid: int
    hosts_file: Path

    @property
    def relayed_address(self):
        return _relayed(self.address)

    def command(self, *command, folder="/"):
        """Returns a command that runs this one there, as a child that signals to the returned one do not reach."""
        enter = ["nsenter", "--target", self.pid, "--net", "--uts", "--mount", "--pid", f"--wdns={folder}"]
        return list(map(str, [*enter, "env", "WARM_PYTHON=", *command]))  # A warm fork would run outside.

    def ip(self, *arguments):
        run(*self.command("ip", *arguments))

    def add_interface(self, name, address):
        """Adds one that no other host reaches, as Docker's is."""
        self.ip("link", "add", "name", name, "type", "bridge")
        self.ip("address", "add", f"{address}/24", "dev", name)
        self.ip("link", "set", name, "up")

    def resolve_own_name(self, address):
        others = [line for line in self.hosts_file.read_text().splitlines() if not line.endswith(f" {self.name}")]
        self.hosts_file.write_text("\n".join([f"{address} {self.name}", *others, ""]))

    def silence(self):
        """Drops its packets both ways. No connection is closed, and no sender gets an error."""
        run("ip", "link", "set", self.port, "nomaster")

    def slow_down(self, rate):
        """Limits its link both ways, to a rate such as `1mbit`."""
        limit = ["root", "tbf", "rate", rate, "burst", "16kb", "latency", "200ms"]
        run("tc", "qdisc", "replace", "dev", self.port, *limit)
        run(*self.command("tc", "qdisc", "replace", "dev", "eth0", *limit))

    def heal(self):
        run("ip", "link", "set", self.port, "master", self.bridge)
        run("tc", "qdisc", "replace", "dev", self.port, "root", "pfifo")
        run(*self.command("tc", "qdisc", "replace", "dev", "eth0", "root", "pfifo"))


class Network:
    """The bridge and its hosts. This process reaches them all, and they reach it at `address`."""

    def __init__(self):
        self._subnet = f"10.{random.SystemRandom().randrange(256)}.{random.SystemRandom().randrange(256)}"
        self._bridge = "b" + self._subnet.replace(".", "-")
        self.address = f"{self._subnet}.1"
        self.hosts = []
        self._numbers = itertools.cycle(range(2, 255))
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        tools = all(map(shutil.which, ["ip", "tc", "unshare", "nsenter"]))
        require(tools and subprocess.run(["unshare", "--net", "true"]).returncode == 0, "The right to make namespaces")
        require(not run("ip", "route", "show", "default"), "A network with no route out")
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        run("ip", "link", "add", "name", self._bridge, "address", hardware_address(self.address), "type", "bridge")
        self._cleanup.callback(run, "ip", "link", "delete", self._bridge)
        run("ip", "address", "add", f"{self.address}/24", "dev", self._bridge)
        run("ip", "link", "set", self._bridge, "up")
        return self

    def __exit__(self, *_):
        for host in list(self.hosts):
            self.remove(host)
        self._cleanup.close()

    def add_host(self, name, own_folders=()):
        """`own_folders` are its disk: it finds them empty, and nobody else sees what it writes there."""
        taken = {host.address for host in self.hosts}
        number = next(number for number in self._numbers if f"{self._subnet}.{number}" not in taken)
        address = f"{self._subnet}.{number}"
        hosts_file = self._folder / name
        hosts_file.write_text(f"127.0.1.1 {name}\n127.0.0.1 localhost\n")
        unshare = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]
        command = [*unshare, "bash", "-c", BOOT, "-", name, hosts_file, *own_folders]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = self._cleanup.enter_context(subprocess.Popen(command, start_new_session=True, **pipes))
        assert (said := process.stdout.readline()) == b"up\n", said
        (first,) = psutil.Process(process.pid).children()
        host = Host(name, address, self._bridge, f"{self._bridge}-{number:x}", first.pid, hosts_file)
        self._plug_in(host)
        self.hosts.append(host)
        return host

    def remove(self, host):
        """Ends all its processes at once. Unless it is silent, their connections are closed."""
        self.hosts.remove(host)
        kill_tree(host.pid)

    def expose(self, url):
        """Returns the URL at which the hosts reach a server on this loopback. It sees their `relayed_address`."""
        target = urlsplit(url).hostname, urlsplit(url).port

        class Relay(socketserver.BaseRequestHandler):
            def handle(self):
                source = _relayed(self.client_address[0])
                with contextlib.suppress(OSError), socket.create_connection(target, None, (source, 0)) as server:
                    threading.Thread(target=_copy, args=(self.request, server), daemon=True).start()
                    _copy(server, self.request)

        relay = self._cleanup.enter_context(socketserver.ThreadingTCPServer((self.address, 0), Relay))
        relay.daemon_threads = True
        relay.socket.listen(128)
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        self._cleanup.callback(relay.shutdown)
        return f"http://{self.address}:{relay.server_address[1]}"

    def _plug_in(self, host):
        peer = ["name", "eth0", "address", hardware_address(host.address), "netns", host.pid]
        run("ip", "link", "add", "name", host.port, "master", self._bridge, "up", "type", "veth", "peer", *peer)
        host.ip("address", "add", f"{host.address}/24", "dev", "eth0")
        host.ip("link", "set", "eth0", "up")

        # In a cloud, a lost host causes no error. Here ARP would, so the neighbours are fixed.
        def neighbour(address, interface):
            return ["neighbour", "replace", address, "lladdr", hardware_address(address), "dev", interface]

        run("ip", *neighbour(host.address, self._bridge))
        host.ip(*neighbour(self.address, "eth0"))
        for other in self.hosts:
            for one, another in [(host, other), (other, host)]:
                one.ip(*neighbour(another.address, "eth0"))
                with one.hosts_file.open("a") as file:
                    print(another.address, another.name, file=file)


def _relayed(address):
    return "127.0.1." + address.rpartition(".")[2]


def _copy(source, sink):
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
