"""Connections between a job's processes, on loopback."""

import pickle
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from shardsage.runtime import channels


@pytest.fixture
def echo():
    with channels.Listener("127.0.0.1", lambda message: message, {}) as listener:
        yield listener.endpoint
        listener.shutdown()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_messages_of_any_size_arrive_whole_and_are_counted(echo):
    channel = channels.connect(echo, {})
    for size in (0, 5, 3_000_000, 5):
        channel.drain_bytes()
        channel.send(("rows", sent := np.arange(size, dtype=np.float32)))
        np.testing.assert_array_equal(channel.receive()[1], sent)
        assert 0 < channel.drain_bytes() - 2 * sent.nbytes < 500


def test_nothing_is_unpickled_without_the_secret(echo, tmp_path):
    with pytest.raises(ConnectionRefusedError, match="secret"):
        channels.connect(replace(echo, secret=b"another job's"), {})
    with socket.create_connection((echo.address, echo.port)) as stranger:
        stranger.sendall(bytes(64) + pickle.dumps(Touch(tmp_path / "unpickled")))
        assert len(stranger.makefile("rb").read()) == 64  # a challenge and a proof, and then it hangs up
    assert not (tmp_path / "unpickled").exists()
    assert "secret" not in repr(echo)


def test_channels_are_encrypted_where_ray_is(echo, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=ray"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    monkeypatch.setenv("RAY_USE_TLS", "1")
    for name, path in (("SERVER_KEY", key), ("SERVER_CERT", certificate), ("CA_CERT", certificate)):
        monkeypatch.setenv(f"RAY_TLS_{name}", str(path))
    channel = channels.connect(echo, {})
    channel.send(sent := np.arange(100_000))
    np.testing.assert_array_equal(channel.receive(), sent)
    with socket.create_connection((echo.address, echo.port)) as plain:
        plain.sendall(bytes(5))  # as long as the header of a TLS record
        assert len(plain.makefile("rb").read()) < 32  # it gets no challenge
