import numpy as np
import pytest
import shardsage
import torch
from safetensors.torch import load_file
from shardsage.features.transforms import model_inputs
from shardsage.nn.files import load_network
from shardsage.nn.hops import inference_hops
from shardsage.sampling.batch import Sampler, StoredFeatures
from shardsage.sampling.views import GraphView
from shardsage.store.csr import CSR

from tests.graphs import (
    PINSAGE,
    make_job,
    make_link_job,
    model_card,
    model_folder,
    node_numbers,
    open_store,
    ratings,
    training_plan,
    vectors,
)
from tests.stock import whole_graph_forward

LONGER = {"train.epochs": 8, "train.learning_rate": 0.01}


@pytest.fixture
def job(tmp_path):
    return make_link_job(tmp_path, *ratings())


def test_pinsage_inference_equals_the_papers_formulas_on_stock_sageconv(job):
    shardsage.run(job, PINSAGE | {"model.id_embeddings": False})
    store, card, weights = (
        open_store(job),
        model_card(job),
        load_file(model_folder(job) / "weights.safetensors"),
    )
    numbers = np.array([n for name in ("film", "user") for n in node_numbers(store, name).values()])
    reader, edges = store.reader(), GraphView(True).neighbors(store)
    lists = reader.sample(inference_hops(store, card, GraphView(True), "all")[0].edges, numbers)
    assert lists.counts.max() == 8
    block = CSR(lists.offsets, (lists.nodes[:, None] == numbers).argmax(axis=1), lists.weights)
    inputs = torch.tensor(reader.gather(model_inputs(store, card.transforms, edges), numbers, np.float32))
    expected = whole_graph_forward(weights, card.architecture, [block] * 2, inputs)
    np.testing.assert_allclose(np.vstack([vectors(job, "film"), vectors(job, "user")]), expected, atol=1e-5)


def test_pinsage_also_trains_on_labels_with_isolated_nodes(tmp_path, tables):
    job = make_job(tmp_path, *tables)
    assert shardsage.run(job, PINSAGE | LONGER | {"model.dropout": 0})["evaluate"]["test"]["accuracy"] > 0.7
    assert np.isfinite(vectors(job)).all()


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_pinsage_with_learned_ids_publishes_what_training_computes(job, layers):
    settings = PINSAGE | {"model.fanouts": [2] * layers}
    shardsage.run(job, settings)
    plan, store = training_plan(job, settings)
    network = load_network(str(model_folder(job)), model_card(job))
    sampler = Sampler(plan.validation.hops, StoredFeatures(plan.validation.inputs, np.float32), False)
    batch = sampler.batch(store.reader(), np.array(list(node_numbers(store, "user").values())))
    np.testing.assert_allclose(vectors(job, "user"), network(batch), atol=1e-5)
