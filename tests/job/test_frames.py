import pytest
import shardsage
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import ToDense, ToSparseTensor

ENDS, WEIGHTS = torch.tensor([[0, 0, 2], [1, 2, 1]]), torch.tensor([1.0, 2.0, 3.0])


def graph_id(graph, folder):
    return shardsage.ingest(shardsage.job_from_graph(graph, folder))["ingest"]["graph"]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_a_transposed_matrix_gives_the_edges_of_edge_index(tmp_path, layout):
    weighted = Data(x=torch.eye(4), edge_index=ENDS, edge_weight=WEIGHTS)
    mixed = HeteroData({"a": {"num_nodes": 3}, "b": {"num_nodes": 5}, ("a", "to", "b"): {"edge_index": ENDS}})
    for graph in (weighted, mixed):
        assert graph_id(ToSparseTensor(layout=layout)(graph), tmp_path / "a") == graph_id(graph, tmp_path / "b")


def test_a_dense_matrix_and_none(tmp_path):
    graph = Data(x=torch.eye(4), edge_index=ENDS)
    assert graph_id(ToDense()(graph), tmp_path / "a") == graph_id(graph, tmp_path / "b")
    with pytest.raises(shardsage.JobError, match="edge_index, adj_t or adj"):
        shardsage.job_from_graph(Data(x=torch.eye(4)), tmp_path)
