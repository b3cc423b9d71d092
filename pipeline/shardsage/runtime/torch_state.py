"""Work inside a user's process, whose torch has settings and random state of its own."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

from shardsage.errors import RunError
from shardsage.runtime.environment import with_variables
from shardsage.runtime.hosts import cpus_here
from shardsage.runtime.threads import MAX_THREADS, SHORT_SPIN

GPU_ADVICE = (
    "It needs a CUDA build, a driver as new as that build, and a container that is given the GPUs. "
    "--set cluster.gpus=0 runs on the CPUs."
)


def sees_cuda() -> bool:
    with default_torch_state():
        return import_module("torch").cuda.is_available()


@contextmanager
def _within_gpu_memory(lack: type[Exception]) -> Iterator[None]:
    try:
        yield
    except lack as error:
        raise RunError(
            f"The GPU is out of memory ({'. '.join(str(error).split('. ')[1:3])}). Stop other programs on it, "
            "lower train.batch_size, model.fanouts or model.dim, or --set cluster.gpus=0."
        ) from None


@contextmanager
def default_torch_state(*, spare_cpus: int = 0) -> Iterator[None]:
    """Inside, torch is set as in a worker. Afterwards it is as it was. Does not import torch."""
    with ExitStack() as stack:
        if "torch" not in sys.modules:
            stack.enter_context(with_variables(SHORT_SPIN))  # in case the work imports it
        else:
            torch = import_module("torch")  # which waits, if another thread is still importing it
            stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
            torch.set_num_threads(min(threads, MAX_THREADS, max(1, cpus_here() - spare_cpus)))
            stack.enter_context(_within_gpu_memory(torch.OutOfMemoryError))
            gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
            stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
            stack.enter_context(torch.inference_mode(False))  # which turns gradients on, too
            for kind in ("cpu", "cuda") if gpus else ("cpu",):
                stack.enter_context(torch.autocast(kind, enabled=False))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
        yield
