from pathlib import Path

import pytest
from shardsage import JobError
from shardsage.job import load_job
from shardsage.schemas import generated_files

ROOT = Path(__file__).parents[2]
MINIMAL = "workdir: out\nedges:\n  link: {path: edges.parquet}\n"


@pytest.fixture
def job_file(tmp_path):
    (tmp_path / "job.yaml").write_text(MINIMAL)
    return tmp_path / "job.yaml"


def test_paths_start_at_the_job_file(job_file):
    job = load_job(job_file, ["edges.far.path=s3://bucket/edges/"])
    assert job.workdir == str(job_file.parent / "out")
    assert job.edges["link"].path == str(job_file.parent / "edges.parquet")
    assert job.edges["far"].path == "s3://bucket/edges"


def test_label_tables_ask_about_nodes_or_pairs(job_file):
    job = load_job(job_file, ["labels={a: {path: a.csv}, b: {path: b.csv, src: payer, timestamp: t}}"])
    assert (job.asked_types("a"), job.asked_types("b")) == (("node",), ("node", "node"))
    assert job.labels["a"].path == str(job_file.parent / "a.csv")
    assert job.objective == "supervised" and job.has_dated_questions


def test_overrides_are_yaml(job_file):
    job = load_job(job_file, ["model.fanouts=[2, 3]", "train.patience=null", "train.learning_rate=1e-3"])
    assert (job.model.fanouts, job.train.patience, job.train.learning_rate) == ([2, 3], None, 0.001)
    assert load_job(job) == job


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "train: unknown key 'epoch'. Did you mean 'epochs'?"),
        ("Workdir=x", "Did you mean 'workdir'?"),
        ("train.epochs=0", "train.epochs: input should be greater than or equal to 1, but got 0"),
        ("train.patience=soon", "train.patience: input should be a valid integer"),
        ("model.aggregator=median", "'mean', 'gcn'"),
        ("model.fanouts=[1000, 1000, 2]", "the limit is 1,000,000"),
        ("train.objective=supervised", "no table names a label"),
        ("labels.y={path: p, id: a, src: b}", "or src and dst for pairs, not both"),
        ("labels.y={path: p, type: nod}", "labels.y.type: there is no node type 'nod'. Did you mean 'node'?"),
        ("labels.y={path: p, features: [label]}", "cannot be a feature"),
        ("nodes.a={path: p, label: y, features: [y]}", "cannot be a feature"),
        ("nodes={a: {path: p}, b: {path: q}}", "needs src_type and dst_type"),
        ("nodes={../up: {path: p}}", "a name starts with a letter or digit"),
        ("edges.link=edges.parquet", "expected keys and values"),
        ("workdir.deep=1", "holds a value"),
        ("epochs", "write key=value"),
        ("workdir=/tmp/ray/session/runtime_resources/working_dir_files/pkg/out", "which Ray deletes"),
    ],
)
def test_a_wrong_setting_is_named(job_file, override, message):
    with pytest.raises(JobError) as error:
        load_job(job_file, [override])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("workdir: out", "edges: this key is required"),
        (MINIMAL + "workdir: other", "line 4: not valid YAML: 'workdir' is given twice"),
        ("workdir: [", "not valid YAML"),
        ("", "must be a YAML mapping"),
        ("#" * 2_000_000, "larger than 1 MB"),
    ],
    ids=["missing", "twice", "syntax", "empty", "huge"],
)
def test_a_wrong_file_is_named(job_file, text, message):
    job_file.write_text(text)
    with pytest.raises(JobError, match=message):
        load_job(job_file)


@pytest.mark.parametrize(
    "path", sorted(set(ROOT.glob("jobs/*.yaml")) - {ROOT / "jobs/runtime-env.yaml"}), ids=lambda path: path.stem
)
def test_example_jobs_load(path):
    assert load_job(path).edges


def test_generated_files_are_current():
    assert [path for path, text in generated_files().items() if (ROOT / path).read_text() != text] == []
