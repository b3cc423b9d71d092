"""The supervised reference job in stock DistDGL, on loopback. Prints its training speed as JSON.

Two "machines" each have a random half of the graph, a /dev/shm, a server and a single-thread trainer.
All of it runs in new Linux namespaces, where only `lo` is up and no process outlives the command.
Torch and DGL are imported late, so that the launchers' memory is not charged to the peer.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from itertools import chain, islice
from pathlib import Path

ADDRESSES = ("127.0.0.1", "127.0.0.2")
PARTS = len(ADDRESSES)
WARM_UP_STEPS = 3


def dtype_of(job):
    import torch

    has = torch.cpu.get_capabilities()
    bf16 = job["train"].get("precision") != "fp32" and any(map(has.get, ("avx512_bf16", "amx_bf16", "bf16")))
    return torch.bfloat16 if bf16 else torch.float32


def partition(job, out):
    import torch

    from benchmarks.peer import Data, dgl

    data = Data(out.parent, dtype_of(job))
    graph = data.graph.formats(["coo", "csr", "csc"])
    is_train = torch.zeros(graph.num_nodes(), dtype=torch.uint8).index_fill_(0, data.train, 1)
    features = data.features.view(torch.uint8)  # as bytes, because DGL cannot put bf16 in shared memory
    graph.ndata.update(features=features, labels=data.labels, is_train=is_train)
    dgl.distributed.partition_graph(graph, "peer", PARTS, str(out), part_method="random")
    (out / "addresses").write_text("".join(f"{address} 30050\n" for address in ADDRESSES))


def serve(_job, out, rank):
    from benchmarks.peer import dgl

    dgl.graphbolt.FusedCSCSamplingGraph = type("Absent", (), {})  # which only `isinstance` is asked about
    addresses, parts = str(out / "addresses"), str(out / "peer.json")
    dgl.distributed.DistGraphServer(int(rank), addresses, 1, PARTS, parts, graph_format=["csc"]).start()


def train(job, out, rank):
    import torch

    from benchmarks.peer import Model, dgl

    rank, settings, dtype = int(rank), job["train"], dtype_of(job)
    # The one patch: a client finds its machine by its interfaces' addresses, and ours share an interface.
    dgl.distributed.rpc_client.local_ip4_addr_list = lambda: {ADDRESSES[rank]}
    dgl.distributed.initialize(str(out / "addresses"))
    torch.distributed.init_process_group("gloo", f"file://{out}/rendezvous", world_size=PARTS, rank=rank)
    graph = dgl.distributed.DistGraph("peer")
    assert graph.get_partition_book().partid == graph.rank() == rank
    features, labels = graph.ndata["features"], graph.ndata["labels"]
    nodes = torch.arange(graph.num_nodes())
    is_train = graph.ndata["is_train"][nodes]
    pool = dgl.distributed.node_split(is_train, graph.get_partition_book())[: int(is_train.sum()) // PARTS]

    torch.manual_seed(rank)
    size = settings["batch_size"] // PARTS
    epochs = (pool[torch.randperm(len(pool))].split(size) for _ in range(settings["epochs"]))
    batches = list(islice(chain.from_iterable(epochs), settings.get("max_steps")))
    model = Model(features.shape[1] // dtype.itemsize, int(labels[nodes].max()) + 1, job["model"])
    replica = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), settings["learning_rate"], fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16)

    def backward(batch):
        blocks, inputs = [], batch
        for fanout in job["model"]["fanouts"]:
            blocks.insert(0, dgl.to_block(dgl.distributed.sample_neighbors(graph, inputs, fanout), inputs))
            inputs = blocks[0].srcdata[dgl.NID]
        with autocast:
            z = replica(blocks, features[inputs].view(dtype))
        loss = torch.nn.functional.cross_entropy(model.logits(z), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        return loss.detach()

    for batch in batches[:WARM_UP_STEPS]:  # these leave the weights as they are
        backward(batch)
    torch.distributed.barrier()
    started = time.perf_counter()
    for batch in batches:
        loss = backward(batch)
        optimizer.step()
        schedule.step()
    torch.distributed.all_reduce(loss)
    seconds = time.perf_counter() - started
    if rank == 0:
        speed = PARTS * sum(map(len, batches)) / seconds
        result = {"seconds": seconds, "examples_per_second": speed, "loss": loss.item() / PARTS}
        (out / "result.json").write_text(json.dumps({"train": result}))
    torch.distributed.destroy_process_group()


def cluster(_job, _out):
    """Process 1 of the namespace: when it ends, the kernel ends all the others."""
    subprocess.run(command("true", "partition"), check=True)
    os.environ.update(DGL_DIST_MODE="distributed", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    running = {}
    for rank in range(PARTS):
        os.mkdir(f"/dev/shm/{rank}")
        for role in ("serve", "train"):
            mount = f"mount --bind /dev/shm/{rank} /dev/shm"
            process = subprocess.Popen(["unshare", "--mount", *command(mount, role, str(rank))])
            running[process.pid] = process
    while running:
        pid, status = os.wait()
        if (process := running.pop(pid, None)) and status:
            sys.exit(f"{' '.join(process.args[-2:])} failed")


def command(setup, *arguments):
    """This module on the same job, after a line of shell."""
    module = [sys.executable, "-m", "benchmarks.distdgl", sys.argv[1]]
    return ["sh", "-c", f'{setup} && exec "$@"', "sh", *module, *arguments]


def launch(job, out):
    if job["train"]["objective"] != "supervised" or job["model"].get("kind") == "pinsage":
        sys.exit("Only supervised GraphSAGE is written for DistDGL.")
    shutil.rmtree(out, ignore_errors=True)
    isolate = "setpriv --pdeathsig KILL unshare --map-root-user --net --mount --pid --kill-child --mount-proc"
    setup = "ip link set lo up && mount -t tmpfs tmpfs /dev/shm"
    subprocess.run([*isolate.split(), *command(setup, "cluster")], stdout=sys.stderr, check=True)
    print((out / "result.json").read_text())


def main(job_file, role="launch", *arguments):
    roles = {function.__name__: function for function in (launch, cluster, partition, serve, train)}
    path = Path(job_file).absolute()
    roles[role](json.loads(path.read_text()), path.parent / "out-peer", *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
