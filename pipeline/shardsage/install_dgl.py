"""`python -m shardsage.install_dgl` installs DGL, which `model.backend: dgl`, `model.layer` and `batches` need.

DGL's last wheel is for Python 3.12, so it cannot be a dependency. It runs on later Pythons all the same, as it
can reach its C library through ctypes. This file needs only the standard library, so that it can run alone.
"""

import subprocess
import sys
import sysconfig
from pathlib import Path


def main() -> None:
    packages = Path(sysconfig.get_path("platlib"))
    wheel = ["--python-version=3.12", "--only-binary=:all:", "--no-deps", "dgl==2.1.0"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", f"--target={packages}", *wheel]
    if status := subprocess.call(pip):
        sys.exit(status)
    # GraphBolt is built for torch 2.2 and earlier, and would fail every `import dgl`.
    (packages / "dgl/graphbolt/__init__.py").write_text("")


if __name__ == "__main__":
    main()
