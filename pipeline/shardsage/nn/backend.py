"""Whose code computes the layers: fused kernels, stock DGL, or the user's.

It comes from the job and is never saved, so a model's files alone cause no import.
"""

import inspect
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from shardsage import storage
from shardsage.errors import JobError
from shardsage.job import Job

EDGE_INPUTS = ("etypes", "edge_feat")  # as DGL's layers name them


@dataclass(frozen=True)
class UserLayer:
    name: str  # module:Class
    root: str  # the folder that the driver imported it from
    source: str  # a hash of its module's file, so that an edit makes stored work stale
    inputs: tuple[str, ...]  # those of EDGE_INPUTS that its `forward` takes

    @staticmethod
    def find(name: str) -> "UserLayer":
        found, module = _imported(name), sys.modules[name.partition(":")[0]]
        files = [
            Path(file) for m in (module, inspect.getmodule(found)) if (file := getattr(m, "__file__", None))
        ]
        root = files[0].parents[module.__name__.count(".") + hasattr(module, "__path__")] if files else ""
        taken = inspect.signature(found.forward).parameters
        source = storage.hash_of(b"".join(file.read_bytes() for file in files))
        return UserLayer(name, str(root), source, tuple(own for own in EDGE_INPUTS if own in taken))

    def load(self) -> Any:
        if self.root not in sys.path:
            sys.path.append(self.root)
        return _imported(self.name)


def _imported(name: str) -> Any:
    from torch import nn

    import_module("shardsage.nn.stock")  # the user's module imports DGL, which has to be prepared for that
    module, _, attribute = name.partition(":")
    try:
        found = getattr(import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise JobError(
            f"model.layer: cannot import {name} ({error}). Put its module beside the job file or install it; "
            "on a cluster, put it in the folder that `ray job submit --working-dir` uploads."
        ) from None
    if not (inspect.isclass(found) and issubclass(found, nn.Module)):
        raise JobError(f"model.layer: {name} is not a subclass of torch.nn.Module.")
    return found


@dataclass(frozen=True)
class Backend:
    stock: bool = False  # SAGEConv's own forward pass, on DGL's blocks
    layer: UserLayer | None = None

    @staticmethod
    def of(job: Job) -> "Backend":
        return Backend(job.model.backend == "dgl", UserLayer.find(job.model.layer) if job.model.layer else None)

    @property
    def identity(self) -> tuple[str, ...]:
        """For digests. The fused kernels add nothing to them."""
        return (self.layer.name, self.layer.source) if self.layer else ("dgl",) * self.stock
