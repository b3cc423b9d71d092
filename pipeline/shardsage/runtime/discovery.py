"""Whether there is a Ray to use, found out without the second that importing it takes."""

import os
import socket
import sys
from pathlib import Path


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def running_address() -> str | None:
    """RAY_ADDRESS, or else what `ray start` left on this machine. None where Ray would be a private one."""
    address = os.environ.get("RAY_ADDRESS") or _started_here()
    return None if address == "local" else address


def _started_here() -> str | None:
    """If that Ray still answers."""
    temporary = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
    try:
        address = Path(temporary, "ray", "ray_current_cluster").read_text().strip()
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except (OSError, ValueError):
        return None
    return address
