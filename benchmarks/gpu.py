"""On one GPU, in one process: every aggregator against the CPU, and the reference job beside plain torch."""

import argparse
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import shardsage
import torch
from shardsage.job import load_job
from shardsage.job.schema import AGGREGATORS
from shardsage.session import Session
from shardsage.tasks.registry import task_to_train
from shardsage.train.loop import Trainer
from shardsage.train.plan import Plan, make_plan

from benchmarks import gpu_peer, measure
from benchmarks.generate import Shape, add_shape_arguments, generate, shape_of

CPU = torch.device("cpu")
CHECKED = Shape(nodes=5_000, edges=50_000, features=32)
MARGIN, FLOOR = 2, 0.005  # the GPU's error may be this many times that of bf16 on the CPU, or this small
ROWS = (  # label, key, format, whether more is better
    ("training steps, seeds/s", "train.examples_per_second", ",.0f", True),
    ("the whole training stage, s", "train.seconds", ".2f", False),
    ("exact embeddings with the Parquet write, s", "embed.seconds", ".2f", False),
    ("ingest (torch: read onto the GPU), s", "ingest.seconds", ".2f", False),
    ("test accuracy", "evaluate.test.accuracy", ".4f", None),
)


def checked_job(folder: Path, aggregator: str) -> Path:
    """`history` ranks the next edges of a log, and all others learn the labels."""
    generate(folder, CHECKED)
    model, train = {"aggregator": aggregator, "dim": 64, "fanouts": [5, 10]}, {"batch_size": 256}
    if aggregator != "history":
        return measure.reference_job(folder, model=model | {"dropout": 0.1}, train=train)
    edges = pq.read_table(folder / "edges.parquet")
    pq.write_table(edges.append_column("time", pa.array(np.arange(len(edges)))), folder / "log.parquet")
    log = {"link": {"path": "log.parquet", "timestamp": "time", "src_type": "user", "dst_type": "node"}}
    return measure.reference_job(
        folder,
        model=model | {"fanouts": [20]},
        train=train | {"objective": "link"},
        edges=log,
        workdir="out-log",
    )


def first_step(plan: Plan, session: Session, device: torch.device, precision: str) -> list[torch.Tensor]:
    """Its embeddings and its gradients."""
    trainer = Trainer(replace(plan, precision=precision), session.store.reader(), device)
    (step,) = trainer.steps(range(1))
    trainer.backward(step)
    gradients = torch.cat([own.grad.flatten() for own in trainer.network.parameters() if own.requires_grad])
    return [trainer.network.in_eval_mode(step.batch).cpu(), gradients.cpu()]


def check(aggregator: str, device: torch.device) -> bool:
    job = load_job(checked_job(measure.SCRATCH / "gpu-check", aggregator))
    with Session(job) as session:
        plan = make_plan(task_to_train(job, session.store), "checked")
        exact = first_step(plan, session, CPU, "fp32")
        there, here = (
            [((found - right).norm() / right.norm()).item() for found, right in zip(own, exact, strict=True)]
            for own in (first_step(plan, session, on, "bf16") for on in (device, CPU))
        )
    agrees = all(error <= max(MARGIN * allowed, FLOOR) for error, allowed in zip(there, here, strict=True))
    measure.print_row(aggregator, *(f"{error:.4f}" for error in (*there, *here)), "yes" if agrees else "NO")
    return agrees


def race(shape: Shape, epochs: int, repeats: int, device: torch.device) -> None:
    """Each side runs once more than it is timed, which loads and compiles its kernels."""
    folder = measure.SCRATCH / "reference"
    generate(folder, shape)
    on_gpu = device.type == "cuda"
    job = measure.reference_job(folder, train={"epochs": epochs}, cluster={"gpus": int(on_gpu)})
    settings, ours, eager, replayed = json.loads(job.read_text()), [], [], []
    for _ in range(1 + repeats):
        shutil.rmtree(folder / "out", ignore_errors=True)
        ours.append(shardsage.run(job))
        for results in (eager, replayed):
            shutil.rmtree(folder / "out-peer", ignore_errors=True)
            results.append(gpu_peer.run(settings, folder, device, replayed=on_gpu and results is replayed))
    measure.print_header("", "shardsage", "torch", "advantage", "torch with a CUDA graph", "advantage")
    for label, key, form, more in ROWS:
        mine, *peers = (measure.middle(results[1:], key) for results in (ours, eager, replayed))
        cells = [
            (format(own, form), "" if more is None else f"{mine / own if more else own / mine:.2f}×")
            for own in peers
        ]
        measure.print_row(label, format(mine, form), *cells[0], *cells[1])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shape_arguments(parser)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument(
        "--repeats", type=int, default=3, help="report the median of this many runs; 0 only checks"
    )
    parser.add_argument("--aggregators", nargs="*", choices=AGGREGATORS, default=AGGREGATORS)
    parser.add_argument("--cpu", action="store_true", help="try this program without a GPU")
    arguments = parser.parse_args(argv)
    if not (arguments.cpu or torch.cuda.is_available()):
        sys.exit("torch sees no GPU here, so there is nothing to check or time.")
    device = CPU if arguments.cpu else torch.device("cuda:0")
    print(f"{'The CPU' if arguments.cpu else torch.cuda.get_device_name(device)}, torch {torch.__version__}\n")
    print("A step in bf16: its relative error against the CPU in fp32\n")
    measure.print_header("", "outputs", "gradients", "the CPU's outputs", "the CPU's gradients", "agrees")
    failed = [name for name in arguments.aggregators if not check(name, device)]
    print()
    if arguments.repeats:
        race(shape_of(arguments), arguments.epochs, arguments.repeats, device)
    if failed:
        sys.exit(f"The GPU differs from the CPU for {', '.join(failed)}.")


if __name__ == "__main__":
    main()
