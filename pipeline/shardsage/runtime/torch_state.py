"""Work inside a user's process, whose torch has settings and random state of its own."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def default_torch_state() -> Iterator[None]:
    """Inside, torch is set as in a new process. Afterwards it is as it was. Does not import torch."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
            stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
            stack.enter_context(torch.inference_mode(False))  # which turns gradients on, too
            stack.enter_context(torch.autocast("cpu", enabled=False))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
        yield
