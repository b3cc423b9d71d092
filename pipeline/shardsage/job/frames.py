"""Tables and graphs that the Python API is given in memory."""

import os
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsage import storage
from shardsage.errors import JobError
from shardsage.storage.workdir import Workdir

_LABELS, _WEIGHTS = ("label", "labels", "y"), ("weight", "edge_weight", "w")
_FEATURES = ("feat", "feature", "features", "x", "h")
_MASKS = {"train_mask": "train", "val_mask": "val", "test_mask": "test"}


def saved(frame: Any, workdir: str) -> str:
    """A Parquet copy that every host can read, named after its bytes, so the same table changes nothing."""
    try:
        pq.write_table(pa.table(frame), sink := pa.BufferOutputStream(), row_group_size=1 << 18)
    except (pa.ArrowException, ValueError) as error:
        raise JobError(f"A {type(frame).__name__} cannot become an Arrow table: {error}") from None
    data = sink.getvalue()
    url = f"{Workdir(workdir).tables}/{storage.hash_of(data)}.parquet"
    if not storage.exists(url):
        storage.write_bytes(url, data)
    return url


def job_from_graph(graph: Any, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """A job over a DGL graph or a PyG `Data` or `HeteroData`.

    It takes features (`feat`, `features`, `x` or `h`), a label (`label` or `y`), `train_mask`, `val_mask`,
    `test_mask`, and edge weights (`weight`, `edge_weight` or `w`). Edges are directed, as in those libraries.
    """
    if hasattr(graph, "canonical_etypes"):
        nodes = {name: (graph.num_nodes(name), graph.nodes[name].data) for name in graph.ntypes}
        edges = {kind: (graph.edges(etype=kind), graph.edges[kind].data) for kind in graph.canonical_etypes}
    elif hasattr(graph, "edge_types"):
        nodes = {name: (graph[name].num_nodes, graph[name]) for name in graph.node_types}
        edges = {kind: _pyg_edges(graph[kind]) for kind in graph.edge_types}
    elif hasattr(graph, "edge_index"):
        nodes, edges = {"_N": (graph.num_nodes, graph)}, {("_N", "_E", "_N"): _pyg_edges(graph)}
    else:
        raise JobError(f"A {type(graph).__name__} is neither a DGL graph nor PyG's Data or HeteroData.")
    names = [name for _, name, _ in edges]
    return {
        "workdir": workdir,
        "nodes": {_named(name): _node_table(*found) for name, found in nodes.items()},
        "edges": {
            _named(name if names.count(name) == 1 else f"{src}-{name}-{dst}"): _edge_table(*found)
            | {"src_type": _named(src), "dst_type": _named(dst)}
            for (src, name, dst), found in edges.items()
        },
    }


def _pyg_edges(data: Any) -> tuple[Any, Any]:
    """The ends and the attributes, from `edge_index` or from a matrix, whose values are weights."""
    if "edge_index" in data:
        return data["edge_index"], data
    if not (name := next((name for name in ("adj_t", "adj") if name in data), None)):
        raise JobError("A PyG graph needs its edges as edge_index, adj_t or adj.")
    if hasattr(data[name], "coo"):  # torch_sparse's SparseTensor
        *ends, values = data[name].coo()
    else:
        matrix = data[name].to_sparse_coo().coalesce()
        ends, values = list(matrix.indices()), matrix.values()
    if len(ends) != 2:
        raise JobError(f"{name} has {len(ends)} dimensions, but an adjacency matrix has two.")
    weighted = values is not None and values.dim() == 1 and bool((values != 1).any())
    return ends[::-1] if name == "adj_t" else ends, {"weight": values} if weighted else {}


def _named(name: str) -> str:
    return {"_N": "node", "_E": "edge"}.get(name, name)


def _column(tensor: Any) -> pa.Array:
    values = tensor.detach().cpu().to_dense()
    values = (values.float() if values.is_floating_point() and values.element_size() < 4 else values).numpy()
    if values.size == len(values):
        return pa.array(values.ravel())
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.size // len(values))


def _node_table(count: int, data: Any) -> dict[str, Any]:
    features = [name for name in _FEATURES if name in data]
    columns = {"id": np.arange(count)} | {name: _column(data[name]) for name in features}
    table: dict[str, Any] = {"features": features}
    if label := next((name for name in _LABELS if name in data), None):
        columns["label"], table["label"] = _column(data[label]), "label"
    if masks := [name for name in _MASKS if name in data]:
        chosen = [data[name].reshape(count, -1)[:, 0].bool().cpu().numpy() for name in masks]
        columns["split"], table["split"] = np.select(chosen, [_MASKS[name] for name in masks], ""), "split"
    return table | {"path": pa.table(columns)}


def _edge_table(ends: Any, data: Any) -> dict[str, Any]:
    columns = {"src": _column(ends[0]), "dst": _column(ends[1])}
    if weight := next((name for name in _WEIGHTS if name in data), None):
        columns["weight"] = _column(data[weight])
    return {"path": pa.table(columns), "directed": True, "weight": weight and "weight"}
