"""Top-k lists and nearest neighbours."""

import weakref
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardsage
import yaml
from shardsage import JobError
from shardsage.cli import app
from shardsage.publish.reading import Part
from shardsage.serve import catalogue, recommend
from typer.testing import CliRunner

from tests.graphs import make_job, make_link_job, ratings, vectors, write
from tests.runs import flip_a_bit, latest


def trained(tmp_path, films, log):
    job = make_link_job(tmp_path, films, log)
    shardsage.train(job), shardsage.embed(job)
    return job


def lists(entry):
    """{id: [items, best first]}."""
    found = {}
    for row in pq.read_table(entry["path"]).sort_by("rank").to_pylist():
        found.setdefault(row["id"], []).append(int(row["item"]))
    return found


def best(scores, k):
    return {i: [j for j in np.argsort(-own)[:k].tolist() if own[j] > -np.inf] for i, own in enumerate(scores)}


@pytest.mark.parametrize("k", [5, 100])
@pytest.mark.parametrize("marked", [True, False])
def test_recommend_is_the_exact_top_k_without_seen_items(tmp_path, monkeypatch, k, marked):
    monkeypatch.setattr(catalogue, "_SEGMENT_VALUES", 16 * 35)
    films, log = ratings()
    log["weight"] = np.arange(1200) % 5  # weight zero counts as seen too
    seen = log["split"] == "train" if marked else log.pop("split") != ""
    job = trained(tmp_path, films, log)
    entry = shardsage.recommend(job, k=k)["recommend"]
    scores = vectors(job, "user") @ vectors(job, "film").T
    scores[log["src"][seen], log["dst"].astype(int)[seen]] = -np.inf
    assert entry["search"] == "exact"
    assert lists(entry) == best(scores, k)
    assert shardsage.recommend(job, k=k)["recommend"]["skipped"]


def test_items_get_similar_items_but_not_themselves(tmp_path):
    job = trained(tmp_path, *ratings())
    scores = vectors(job, "film") @ vectors(job, "film").T
    np.fill_diagonal(scores, -np.inf)
    found = lists(shardsage.recommend(job, k=3, query_type="film")["recommend"])
    assert {int(name): own for name, own in found.items()} == best(scores, 3)
    entry = shardsage.similar(job, "0007", k=3)["similar"]
    assert (entry["id"], entry["display"]) == ("0007", "Film 0007")
    assert [(n["id"], n["display"]) for n in entry["neighbors"]] == [
        (f"{i:04}", f"Film {i:04}") for i in found["0007"]
    ]
    assert [n["score"] for n in entry["neighbors"]] == pytest.approx(scores[7, found["0007"]], abs=1e-6)


def test_a_large_catalogue_is_searched_approximately_and_its_recall_is_true(tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "MAX_EXACT", 100)
    job = trained(tmp_path, *ratings(users=400, items=2000))
    rough, exact = (shardsage.recommend(job, exact=exact)["recommend"] for exact in (False, True))
    found, expected = (
        pq.read_table(own["path"]).sort_by([("id", "ascending"), ("rank", "ascending")])["score"].to_numpy()
        for own in (rough, exact)
    )
    recall = np.mean(found.reshape(-1, 20) >= expected[19::20, None] - 1e-6)  # a tie is as good
    assert (rough["search"], exact["search"], rough["rows"]) == ("approximate", "exact", 400 * 20)
    assert recall > 0.9
    assert rough["recall"] == pytest.approx(recall, abs=0.04)
    assert len(shardsage.similar(job, 3, among="film", k=1000)["similar"]["neighbors"]) == 1000


def test_wrong_requests_are_named(tmp_path):
    films, log = ratings()
    job = trained(tmp_path, films, log)
    assert shardsage.similar(job, "7")["similar"]["type"] == "user"  # no film is "7"; one is "0007"
    with pytest.raises(JobError, match="No film or user has the id 'nope'"):
        shardsage.similar(job, "nope")
    with pytest.raises(JobError, match="Did you mean 'film'"):
        shardsage.recommend(job, query_type="films")
    with pytest.raises(JobError, match="between 1 and 1,000"):
        shardsage.recommend(job, k=0)
    write(tmp_path / "edges.parquet", {name: column[:99] for name, column in log.items()})
    with pytest.raises(JobError, match="tables have changed"):
        shardsage.recommend(job)


def test_titles_stay_text_on_the_terminal(tmp_path):
    films, log = ratings()
    job = trained(tmp_path, films | {"title": ["\x1b[2J[bold]Up\nside"] * 60}, log)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    output = CliRunner().invoke(app, ["similar", str(tmp_path / "job.yaml"), "0001", "-k", "2"]).stdout
    assert output.count("[2J[bold]Up side") == len(output.splitlines()) == 3
    assert "\x1b" not in output


def test_a_damaged_index_and_damaged_lists_are_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "MAX_EXACT", 10)
    job = trained(tmp_path, *ratings())
    before = lists(entry := shardsage.recommend(job, k=3)["recommend"])
    (index,) = Path(job["workdir"]).glob("_cache/index-*/*.faiss")
    whole = index.read_bytes()
    flip_a_bit(index), flip_a_bit(Path(entry["path"], "part-00000.parquet"))
    assert lists(shardsage.recommend(job, k=3)["recommend"]) == before
    assert index.read_bytes() == whole


def test_after_a_rollback_the_older_run_recommends_what_is_still_unseen(tmp_path):
    films, log = ratings()
    del log["split"]
    job = trained(tmp_path, films, log)
    run, scores = latest(job), vectors(job, "user") @ vectors(job, "film").T
    later = {"src": np.append(log["src"][10:], [5, 999]), "dst": np.append(log["dst"][10:], ["0059", "0001"])}
    write(tmp_path / "edges.parquet", later)  # user 0 has gone, 5 has seen more, and 999 is new
    shardsage.embed(job, {"graph.shards": 3}), shardsage.rollback(job)
    scores[later["src"][:-1], later["dst"].astype(int)[:-1]] = -np.inf
    assert lists(shardsage.recommend(job, k=60)["recommend"]) == best(scores, 60)
    with pytest.raises(JobError, match="Put back the tables"):
        shardsage.evaluate(job)
    write(tmp_path / "edges.parquet", log)
    assert shardsage.evaluate(job, {"graph.shards": 4})["evaluate"]["run"] == run == latest(job)


def test_after_a_rollback_or_a_backfill_dated_tables_are_read_again(tmp_path):
    films, log = ratings()
    job = make_link_job(tmp_path, films, log)
    for day in (1, 2, 3):
        write(tmp_path / f"2027-01-0{day}.parquet", pa.table(log)[day:])
    job["edges"]["link"]["path"] = f"{tmp_path}/{{run_id}}.parquet"
    shardsage.train(job, run_id="2027-01-02")
    shardsage.embed(job, run_id="2027-01-02"), shardsage.embed(job, run_id="2027-01-03")
    shardsage.embed(job, run_id="2027-01-01")
    assert shardsage.recommend(job)["recommend"]["run"] == "2027-01-03"
    shardsage.rollback(job)
    assert (
        shardsage.evaluate(job)["evaluate"]["run"]
        == shardsage.recommend(job)["recommend"]["run"]
        == "2027-01-02"
    )


@pytest.mark.parametrize("include_seen", [False, True])
@pytest.mark.parametrize("most_exact", [1000, 5], ids=["exact", "indexed"])
def test_lists_can_keep_to_some_items_and_some_queries(tmp_path, monkeypatch, capsys, include_seen, most_exact):
    monkeypatch.setattr(catalogue, "_SEGMENT_VALUES", 16 * 12)
    monkeypatch.setattr(catalogue, "MAX_EXACT", most_exact)
    films, log = ratings()
    job, stock, users = trained(tmp_path, films, log), np.arange(0, 60, 3), [7, 3, 100, 7]
    (tmp_path / "stock.csv").write_text("shelf,dst\n" + "".join(f"a,{i:04}\n" for i in [*stock, 9999]))
    scores = np.where(np.isin(np.arange(60), stock), vectors(job, "user") @ vectors(job, "film").T, -np.inf)
    if not include_seen:
        scores[log["src"][log["split"] == "train"], log["dst"][log["split"] == "train"].astype(int)] = -np.inf
    options = {"k": 6, "among": tmp_path / "stock.csv", "include_seen": include_seen}
    everyone = shardsage.recommend(job, **options)["recommend"]
    assert "1 ids" in capsys.readouterr().err
    some = shardsage.recommend(job, only=pa.table({"id": users}), **options)["recommend"]
    assert lists(everyone) == best(scores, 6)
    assert lists(some) == {user: best(scores, 6)[user] for user in users}


def test_a_query_that_the_run_lacks_or_a_list_of_no_items_is_refused(tmp_path):
    job = trained(tmp_path, *ratings())
    with pytest.raises(JobError, match="are no user of the run, such as 500"):
        shardsage.recommend(job, only=pa.table({"id": [1, 500]}))
    with pytest.raises(JobError, match=r"--among: .* lists no film"):
        shardsage.recommend(job, among=pa.table({"id": [1, 2]}))


def test_one_list_from_load_is_the_list_that_the_command_writes(tmp_path):
    films, log = ratings()
    job, history = trained(tmp_path, films, log), log["dst"][:8]
    recommender = shardsage.load(job)

    def items(*query, **options):
        return [int(item["id"]) for item in recommender.recommend(*query, k=5, **options)]

    assert items(3) == lists(shardsage.recommend(job, k=5)["recommend"])[3]
    assert (
        items(3, include_seen=True) == lists(shardsage.recommend(job, k=5, include_seen=True)["recommend"])[3]
    )
    scores = vectors(job, "film") @ recommender.embed(neighbors=history, node_type="user")
    scores[history.astype(int)] = -np.inf
    assert items(neighbors=history) == best(scores[None], 5)[0]
    assert items(neighbors=history, among=films["id"][:20]) == best(scores[None, :20], 5)[0]
    assert items(3, among=["no such film"]) == []
    with pytest.raises(JobError, match="No user has the id 500"):
        recommender.recommend(500)


def test_similar_items_go_by_cosine_whatever_their_lengths(tmp_path):
    job = make_link_job(tmp_path, *ratings(), model={"normalize": "none"})
    shardsage.train(job), shardsage.embed(job)
    films = vectors(job, "film") / np.linalg.norm(vectors(job, "film"), axis=1, keepdims=True)
    expected = best(np.where(np.eye(60), -np.inf, films @ films.T), 4)
    found = lists(shardsage.recommend(job, k=4, query_type="film")["recommend"])
    assert {int(film): own for film, own in found.items()} == expected
    assert [int(n["id"]) for n in shardsage.similar(job, "0007", k=4)["similar"]["neighbors"]] == expected[7]


def test_a_task_holds_a_bounded_share_of_the_catalogue_and_of_its_queries(tmp_path, monkeypatch):
    job = make_link_job(tmp_path, *ratings(), graph={"shards": 1})
    shardsage.train(job), shardsage.embed(job)
    expected, held, asked = lists(shardsage.recommend(job, k=4)["recommend"]), weakref.WeakValueDictionary(), []
    monkeypatch.setattr(catalogue, "_SEGMENT_VALUES", 16 * 25)
    monkeypatch.setattr(catalogue, "_READ_VALUES", 16 * 7)
    monkeypatch.setattr(recommend, "_VALUES_AT_ONCE", 16 * 50)
    read, search = catalogue.Segment.vectors, catalogue._search

    def reading_alone(segment):
        assert not held and len(segment) <= 25
        return held.setdefault(0, read(segment))

    monkeypatch.setattr(catalogue.Segment, "vectors", reading_alone)
    monkeypatch.setattr(catalogue, "_search", lambda *own: asked.append(len(own[1])) or search(*own))
    entry = shardsage.recommend(job, k=4, exact=True)["recommend"]
    assert (lists(entry), entry["rows"]) == (expected, 4 * 120)
    assert max(asked) <= 50


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("served"), *ratings())


def test_a_second_query_reads_no_part_again(served, monkeypatch):
    recommender, stock = shardsage.load(served), [f"{i:04}" for i in range(60)]

    def answers():
        similar = shardsage.similar(served, "0007", k=59)["similar"]["neighbors"]
        return recommender.recommend(3), recommender.recommend(3, among=stock), similar

    first = answers()
    monkeypatch.delattr(Part, "verified")
    assert answers() == first


@pytest.mark.parametrize(
    "kind", [list, set, iter, np.array, pa.array, pandas.Series, lambda own: pa.chunked_array([own])]
)
def test_ids_come_in_any_collection(served, kind):
    recommender, stock = shardsage.load(served), ["0001", "0002", "0003", "gone"]
    found = recommender.recommend(neighbors=kind(stock[:1]), among=kind(stock), k=10**12)
    assert sorted(item["id"] for item in found) == stock[1:3]


def test_a_query_with_bad_arguments_gets_a_job_error(served):
    recommender = shardsage.load(served)
    assert recommender.recommend("3") == recommender.recommend(np.int32(3)) == recommender.recommend(3)
    assert len(recommender.recommend(3, k=10**12, include_seen=True)) == 60
    assert recommender.recommend(3, among=[]) == recommender.recommend(3, among=[2**70, "x"]) == []
    for problem, arguments in {
        "Give the id of a user": {},
        "k is 2.5": {"node_id": 3, "k": 2.5},
        r"among takes a list of ids, such as \['0001'\]": {"node_id": 3, "among": "0001"},
        "neighbors takes a list": {"neighbors": "0001"},
        "among holds a missing value": {"node_id": 3, "among": ["0001", None]},
        "among holds something that is no id": {"node_id": 3, "among": [object()]},
        "node_id": {"node_id": [3, 4]},
        "No film has the id 'gone'": {"neighbors": ["gone"]},
    }.items():
        with pytest.raises(JobError, match=problem):
            recommender.recommend(**arguments)


def test_a_loaded_recommender_outlives_tonights_ingest(tmp_path):
    films, log = ratings()
    job = trained(tmp_path, films, log)
    used, unused = shardsage.load(job), shardsage.load(job)
    used.recommend(neighbors=[])
    expected = shardsage.load(job).recommend(3)
    write(tmp_path / "edges.parquet", {name: column[:-1] for name, column in log.items()})
    shardsage.embed(job)
    assert used.recommend(3) == unused.recommend(3) == expected


def test_within_one_type_a_node_is_not_recommended_to_itself(tmp_path, tables):
    job = make_job(tmp_path, None, tables[1], train={"objective": "link"})
    shardsage.train(job), shardsage.embed(job)
    node = tables[1]["src"][0]
    found = shardsage.load(job).recommend(node, k=1000, include_seen=True)
    assert node not in [item["id"] for item in found] and len(found) == len(vectors(job)) - 1
