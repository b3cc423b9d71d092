"""TCP connections between a job's processes, for calls that are too many or too large to pay Ray's price.

A listener binds its host's Ray address and has a secret that only Ray hands out, so Ray's token guards it too.
Both ends prove that they know the secret before either unpickles a byte. Where Ray uses TLS, so do they.
"""

import hmac
import io
import os
import pickle
import secrets
import socket
import socketserver
import ssl
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

BROKEN = (OSError, EOFError, pickle.UnpicklingError)  # how the loss of a peer shows

Reducers = Mapping[type, Callable[[Any], Any]]  # as in `copyreg`

_SILENT_SECONDS = 15  # after which a peer's host counts as gone. A busy process's host still answers probes
_PROBE_SECONDS = 3
_PROOF_BYTES = 32
_BUFFER_BYTES = 1 << 15


@dataclass(frozen=True)
class Endpoint:
    address: str
    port: int
    secret: bytes = field(repr=False)


class _Stream(io.RawIOBase):
    """A socket that counts its bytes."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self.bytes = connection, 0

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.bytes += (count := self._connection.recv_into(buffer))
        return count

    def write(self, data: Any) -> int:
        self._connection.sendall(data)
        self.bytes += (count := memoryview(data).nbytes)
        return count


class Channel:
    """One end of a connection, for one thread at a time. Pickle reads and writes large arrays in place."""

    def __init__(self, connection: socket.socket, secret: bytes, reducers: Reducers, *, serving: bool) -> None:
        connection.settimeout(_SILENT_SECONDS)
        _tune(connection, serving)
        connection = _encrypted(connection, serving)
        weakref.finalize(self, connection.close)
        self._stream, self._reducers = _Stream(connection), reducers
        self._incoming = io.BufferedReader(self._stream, _BUFFER_BYTES)
        self._authenticate(secret, serving)
        connection.settimeout(None)

    def _authenticate(self, secret: bytes, serving: bool) -> None:
        """A proof names its side, so that neither end's can be played back to it."""
        self._stream.write(ours := secrets.token_bytes(_PROOF_BYTES))
        theirs = self._incoming.read(_PROOF_BYTES)
        self._stream.write(hmac.digest(secret, bytes([serving]) + theirs + ours, "sha256"))
        expected = hmac.digest(secret, bytes([not serving]) + ours + theirs, "sha256")
        if not hmac.compare_digest(self._incoming.read(_PROOF_BYTES), expected):
            raise ConnectionRefusedError("the peer does not know the secret")

    def send(self, message: Any) -> None:
        pickler = pickle.Pickler(self._stream, protocol=5)
        pickler.dispatch_table = self._reducers
        pickler.dump(message)

    def receive(self) -> Any:
        return pickle.load(self._incoming)

    def drain_bytes(self) -> int:
        """Sent and received since the last call."""
        count, self._stream.bytes = self._stream.bytes, 0
        return count


def _tune(connection: socket.socket, serving: bool) -> None:
    options = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": _PROBE_SECONDS, "TCP_KEEPINTVL": _PROBE_SECONDS}
    if not serving:  # an answer may lie unread for longer, while its caller waits for another
        options["TCP_USER_TIMEOUT"] = 1000 * _SILENT_SECONDS
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in options.items():
        if hasattr(socket, name):  # as on Linux, which several hosts need
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _encrypted(connection: socket.socket, serving: bool) -> socket.socket:
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return connection
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serving else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED  # the secret tells which peer it is
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])
    return context.wrap_socket(connection, server_side=serving)


def connect(endpoint: Endpoint, reducers: Reducers) -> Channel:
    connection = socket.create_connection((endpoint.address, endpoint.port), _SILENT_SECONDS)
    return Channel(connection, endpoint.secret, reducers, serving=False)


class Listener(socketserver.ThreadingTCPServer):
    """Answers each message, in a thread for each connection."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: str, answer: Callable[[Any], Any], reducers: Reducers) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, 0), socketserver.BaseRequestHandler)
        self.endpoint = Endpoint(address, self.server_address[1], secrets.token_bytes(_PROOF_BYTES))
        self._answer, self._reducers = answer, reducers
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request: Any, _: Any) -> None:
        with suppress(*BROKEN):
            channel = Channel(request, self.endpoint.secret, self._reducers, serving=True)
            while True:
                channel.send(self._answer(channel.receive()))
