"""Whether there is a Ray to use, found out without the second that importing it takes."""

import os
import socket
import sys
from pathlib import Path


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def running_address() -> str | None:
    """RAY_ADDRESS, or else what `ray start` left on this machine. None where Ray would be a private one."""
    if (address := os.environ.get("RAY_ADDRESS")) and not names_job_server():
        return None if address == "local" else address
    temporary = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
    try:
        address = Path(temporary, "ray", "ray_current_cluster").read_text().strip()
    except OSError:
        return None
    return address if answers(address) else None


def names_job_server() -> bool:
    """Whether RAY_ADDRESS is there for `ray job submit`. No driver can join such an address."""
    return os.environ.get("RAY_ADDRESS", "").startswith(("http://", "https://"))


def answers(address: str, seconds: float = 2) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=seconds).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True
