"""A user's own loop."""

import numpy as np
import pytest
import shardsage
import torch
from shardsage.nn.stock import SAGEConv

from tests.graphs import make_job, make_link_job, ratings, write
from tests.payments import payments, payments_job


def test_stock_dgl_learns_from_the_batches(job):
    torch.manual_seed(0)
    train, test = (shardsage.batches(job, split) for split in ("train", "test"))
    convs = torch.nn.ModuleList(
        [SAGEConv(train.in_feats, 16, "mean"), SAGEConv(16, len(train.classes), "mean")]
    )
    optimizer = torch.optim.Adam(convs.parameters(), 0.02)

    def logits(blocks, inputs):
        return convs[1](blocks[1], convs[0](blocks[0], inputs).relu())

    for _ in range(10):
        for blocks, inputs, labels in train:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits(blocks, inputs), labels).backward()
            optimizer.step()
    assert torch.cat([logits(*batch[:2]).argmax(dim=1) == batch.labels for batch in test]).float().mean() > 0.8


@pytest.mark.parametrize("split", ["train", "val"])
def test_an_epoch_has_each_node_of_the_split_once_with_its_label(job, tables, split):
    loader, nodes = shardsage.batches(job, split), tables[0]
    epochs = [
        [
            pair
            for blocks, _, labels in loader
            for pair in zip(loader.ids(blocks[-1]), labels.tolist(), strict=True)
        ]
        for _ in range(2)
    ]
    chosen = nodes["split"] == split
    assert (
        sorted(epochs[0])
        == sorted(epochs[1])
        == sorted(zip(nodes["id"][chosen], nodes["label"][chosen], strict=True))
    )
    assert (epochs[0] != epochs[1]) == (split == "train")


def test_a_link_batch_holds_its_pairs_but_not_their_edges(tmp_path):
    films, log = ratings()
    loader, pairs = shardsage.batches(make_link_job(tmp_path, films, log, model={"fanouts": [100]})), []
    for (block,), _, labels in loader:
        own = set(map(tuple, labels.T.tolist()))
        assert block.num_edges()
        assert not own & set(zip(*(end.tolist() for end in block.edges()), strict=True))
        pairs += [tuple(np.array(loader.ids(block), object)[list(pair)]) for pair in own]
    assert sorted(pairs) == sorted(
        zip(*(log[end][log["split"] == "train"] for end in ("src", "dst")), strict=True)
    )


def test_a_dated_question_comes_with_its_label_its_own_features_and_only_its_past(tmp_path):
    accounts, paid = payments(100)
    job = payments_job(tmp_path, accounts, paid)
    job["nodes"]["account"]["label"] = "tier"
    loader, found = shardsage.batches(job, "val", {"model.fanouts": [50, 2]}, name="fraud"), []
    for blocks, _, labels in loader:
        names, degrees = np.reshape(loader.ids(blocks[-1]), (-1, 2)), blocks[-1].in_degrees().view(-1, 2)
        found += zip(*names.T, labels.tolist(), degrees[:, 0].tolist(), strict=True)
        assert blocks[-1].dstdata["row"].shape == (2 * len(labels), loader.row_feats)
    ends = np.stack([paid["payer"], paid["payee"]])
    past = [(ends[:, paid["time"] < paid["time"][row]] == ends[0, row]).sum() for row in range(80, 90)]
    assert sorted(found) == sorted(zip(*ends[:, 80:90], paid["fraud"][80:90], past, strict=True))


def test_a_node_that_is_asked_about_twice_is_two_destination_nodes(tmp_path):
    asked = {"id": [0, 1, 0, 2], "label": [0, 1, 2, 3], "split": ["train"] * 4}
    job = make_job(tmp_path, {"id": range(4), "x": np.eye(4).tolist()}, {"src": [0, 1, 2], "dst": [1, 2, 3]})
    job["labels"] = {"kind": {"path": write(tmp_path / "asked.parquet", asked), "split": "split"}}
    ((blocks, rows, labels),) = shardsage.batches(job)
    for block in blocks:
        rows = torch.zeros(block.num_dst_nodes(), 4).index_add(0, block.edges()[1], rows[block.edges()[0]])
    walks = np.array([[1, 0, 1, 0], [0, 2, 0, 1], [1, 0, 1, 0], [1, 0, 2, 0]])  # of two steps
    assert rows.tolist() == walks[labels].tolist()


def test_a_split_without_examples_is_refused(job):
    with pytest.raises(shardsage.JobError, match="train, val or test"):
        shardsage.batches(job, "validation")
    with pytest.raises(shardsage.JobError, match="no val examples"):
        shardsage.batches(job, "val", {"train.objective": "unsupervised"})
