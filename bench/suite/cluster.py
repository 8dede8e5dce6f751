"""A running Flotilla, etcd or Valkey, at equal durability."""

import secrets
import shutil
import socket
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from . import volume
from .network import Link, Network
from .node import HOST, Node, encoded, free_address
from .tools import WORK, Tools, output_of, wait_for

ETCD_QUOTA_BYTES = 16 << 30
HISTORY_BYTES_MAX = 200 << 20
START_SECONDS_MAX = 20


@dataclass(frozen=True)
class Server:
    product: Literal["Flotilla", "etcd", "Valkey"]
    nodes: int = 1
    flags: tuple[str, ...] = ()
    secure: bool = False
    """Clients use TLS, and log in as a user who may touch only the keys under `/`."""
    own_volumes: bool = False
    """Each node's data is on a file system of its own."""
    link: Link | None = None
    """What lies between the members, if not plain loopback."""


class Cluster:
    def __init__(self, tools: Tools, server: Server) -> None:
        self.server = server
        self.program = tools.program(server.product)
        (WORK / "data").mkdir(parents=True, exist_ok=True)
        self.directory = Path(tempfile.mkdtemp(dir=WORK / "data"))
        self.nodes: list[Node] = []
        self.filled = False
        self.network = Network(server.link) if server.link else None
        self.client_flags: dict[str, str] = {}
        """What the load generator needs to get in."""
        self._size_compacted_bytes = 0
        self._certificate = self.directory / "certificate.pem" if server.secure else None
        self._key = self.directory / "key.pem"

    def start(self) -> None:
        if self._certificate:
            self._make_certificate(self._certificate)
        founders = [self._new_node(f"node{number}") for number in range(self.server.nodes)]
        for node in founders:
            self._launch(node, founders, "new")
        for node in founders:
            self.wait_until_serving(node)
        if self._certificate:
            self._enable_auth(self._certificate)

    def close(self) -> None:
        for node in self.nodes:
            node.kill()
        if self.network:
            self.network.close()
        for directory in filter(Path.is_mount, self.directory.iterdir()):
            volume.unmount(directory)
        shutil.rmtree(self.directory)

    def wait_until_serving(self, node: Node) -> None:
        wait_for(f"{self.server.product} to serve", partial(self._serves, node), START_SECONDS_MAX, 0.005)

    def primary(self) -> Node:
        def find() -> Node | None:
            statuses = ((node, node.call("maintenance/status")) for node in self.nodes)
            return next((node for node, said in statuses if said.get("leader") == said["header"]["member_id"]), None)

        return self.nodes[0] if len(self.nodes) == 1 else wait_for("a primary", find)

    def followers(self) -> list[Node]:
        primary = self.primary()
        return [node for node in self.nodes if node is not primary]

    def compact(self) -> None:
        """Returns when the history is gone."""
        primary = self.primary()
        revision = primary.call("kv/put", {"key": encoded("/bench/compacted")})["header"]["revision"]
        primary.call("kv/compaction", {"revision": revision, "physical": True})
        self.note_compacted()

    def note_compacted(self) -> None:
        self._size_compacted_bytes = self._size_bytes()

    def trim_history(self) -> None:
        """Keeps one run from weighing on the next."""
        if self._size_bytes() - self._size_compacted_bytes > HISTORY_BYTES_MAX:
            self.compact()

    def add_learner(self) -> tuple[Node, str]:
        """Returns the new node, started, and its member id."""
        node = self._new_node(f"learner{secrets.token_hex(4)}")
        request = {"peerURLs": [node.peer_url], "isLearner": True}
        added = wait_for("a learner's place", lambda: self.nodes[0].call("cluster/member/add", request))
        self._launch(node, [*self.nodes, node], "existing")
        return node, added["member"]["ID"]

    def remove(self, node: Node, member_id: str) -> None:
        node.kill()
        self.nodes.remove(node)
        wait_for("a member's removal", lambda: self.nodes[0].call("cluster/member/remove", {"ID": member_id}))

    def _size_bytes(self) -> int:
        if self.server.product == "Valkey":
            return 0
        return int(self.nodes[0].call("maintenance/status").get("dbSizeInUse", 0))

    def _serves(self, node: Node) -> bool:
        if self.server.product == "Valkey":
            node.check_alive()
            with socket.create_connection((HOST, int(node.address.split(":")[1]))) as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(16).startswith(b"+PONG")
        node.holds("/bench/ready")
        return True

    def _new_node(self, name: str) -> Node:
        return Node(name, self.directory / name, self._certificate)

    def _launch(self, node: Node, members: list[Node], state: str) -> None:
        if self.server.own_volumes:
            volume.mount(node.directory)
        if self.server.product == "Valkey":
            node.directory.mkdir()
            node.command = [
                *(self.program, "--bind", HOST, "--port", node.address.split(":")[1], "--dir", node.directory),
                *("--appendonly", "yes", "--appendfsync", "always", "--save", ""),
            ]
        else:
            flags = {
                "name": node.name,
                "data-dir": node.directory,
                "listen-client-urls": node.url,
                "advertise-client-urls": node.url,
                "listen-peer-urls": node.peer_url,
                "initial-advertise-peer-urls": node.peer_url,
                "initial-cluster": ",".join(f"{member.name}={member.peer_url}" for member in members),
                "initial-cluster-state": state,
            }
            if self.network:
                behind_relay = free_address()
                self.network.relay(node.peer_address, behind_relay)
                flags["listen-peer-urls"] = f"http://{behind_relay}"
            if self._certificate:
                flags |= {"cert-file": self._certificate, "key-file": self._key}
            if self.server.product == "etcd":
                flags |= {"quota-backend-bytes": ETCD_QUOTA_BYTES, "log-level": "error"}
                node.environment = {"GOGC": "400"}
            verb = ["serve"] if self.server.product == "Flotilla" else []
            node.command = [self.program, *verb, *(f"--{name}={value}" for name, value in flags.items())]
        node.command = [*node.command, *self.server.flags]
        node.start()
        self.nodes.append(node)

    def _make_certificate(self, certificate: Path) -> None:
        output_of(
            [
                *("openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", "/CN=bench"),
                *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", self._key, "-out", certificate),
                *("-addext", f"subjectAltName=IP:{HOST}", "-addext", "basicConstraints=critical,CA:FALSE"),
            ]
        )

    def _enable_auth(self, certificate: Path) -> None:
        password = secrets.token_hex(16)
        call = self.nodes[0].call
        for name in ("root", "bench"):
            call("auth/role/add", {"name": name})
            call("auth/user/add", {"name": name, "password": password})
            call("auth/user/grant", {"user": name, "role": name})
        permission = {"permType": "READWRITE", "key": encoded("/"), "range_end": encoded("0")}
        call("auth/role/grant", {"name": "bench", "perm": permission})
        call("auth/enable")
        for node in self.nodes:
            node.token = node.call("auth/authenticate", {"name": "root", "password": password})["token"]
        self.client_flags = {"cacert": str(certificate), "user": "bench", "password": password}
