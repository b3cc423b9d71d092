"""`init` finds the keys and the parts of several tables."""

import re

import numpy as np
import pandas
import pytest
import shardsage
import yaml
from shardsage.cli import app
from typer.testing import CliRunner

RNG = np.random.default_rng(0)
START = pandas.Timestamp("2024-01-01")


def days(count, most=300):
    return START + pandas.to_timedelta(RNG.integers(most, size=count), "D")


def pick(first, last, count):
    return RNG.integers(first, last + 1, count)


def init(folder, tables, suffix="parquet"):
    """The job's keys, and all that init said."""
    for name, columns in tables.items():
        getattr(pandas.DataFrame(columns), f"to_{suffix}")(folder / f"{name}.{suffix}", index=False)
    notes = shardsage.init(folder, output=(path := folder / "job.yaml"))["init"]["notes"]
    assert all(note in path.read_text() for own in notes.values() for note in own)
    return yaml.safe_load(path.read_text()), " ".join(note for own in notes.values() for note in own)


def ends(job):
    return {(table["src_type"], table["dst_type"]) for table in job["edges"].values()}


def features(job):
    sections = (job.get(section, {}) for section in ("nodes", "edges", "labels"))
    return {name for tables in sections for table in tables.values() for name in table.get("features", ())}


def shop(own, other):
    """Every id and count is a small integer. `own` and `other` name a table's key, in it and elsewhere."""
    churned, ordered = pick(0, 1, 80), days(400)
    return {
        "customers": {
            own("customer"): range(1, 81),
            "age": pick(18, 60, 80),
            "signup_date": days(80, 5),
            "last_login": days(80),
            "churn_reason": np.where(churned, "price", "none"),
            "state7": churned * 3,
        },
        "products": {own("product"): range(1, 41), other("category"): pick(1, 5, 40), "stock": pick(1, 40, 40)},
        "categories": {own("category"): range(1, 6), "name": list("abcde")},
        "stores": {own("store"): range(1, 9), "size": pick(1, 8, 8)},
        "orders": {
            own("order"): range(1, 401),
            **{
                other(name): pick(1, last, 400)
                for name, last in (("customer", 80), ("product", 40), ("store", 8))
            },
            other("status"): pick(1, 5, 400),
            "quantity": pick(1, 8, 400),
            "order_date": ordered,
            "shipped_at": ordered + pandas.Timedelta(days=2),
        },
        "logins": {other("customer"): pick(1, 80, 200), "time": days(200), "minutes": pick(1, 40, 200)},
        "churn": {other("customer"): range(1, 81), "as_of": days(80), "churned": churned},
    }


STYLES = {
    "snake": ("{}_id".format, "{}_id".format, "parquet"),
    "camel": ("{}Id".format, "{}Id".format, "csv"),
    "rails": (lambda _: "id", "{}_id".format, "csv"),
    "upper": (lambda _: "ID", lambda name: f"{name.upper()}ID", "parquet"),
    "warehouse": (lambda name: f"{name[0]}_{name[:4]}key", lambda name: f"x_{name[:4]}key", "parquet"),
}


@pytest.mark.parametrize(("own", "other", "suffix"), STYLES.values(), ids=STYLES)
def test_a_shop_in_any_style(tmp_path, own, other, suffix):
    job, said = init(tmp_path, tables := shop(own, other), suffix)
    assert set(job["nodes"]) == {"customer", "product", "category", "store"}
    orders = {("customer", "product"), ("customer", "store"), ("product", "store")}
    assert ends(job) == {*orders, ("product", "category"), ("customer", "login")}
    assert {table.get("timestamp") for table in job["edges"].values()} == {"order_date", "time", None}
    asked = {"id": other("customer"), "type": "customer", "label": "churned", "timestamp": "as_of"}
    assert job["labels"] == {"churn": {"path": f"churn.{suffix}", **asked}}
    assert features(job) == {
        "age",
        "signup_date",
        "stock",
        "size",
        "name",
        "quantity",
        "minutes",
        other("status"),
    }
    written = (tmp_path / "job.yaml").read_text()
    assert all(re.search(rf"\b{column}\b", written) for table in tables.values() for column in table)
    assert "'state7': 'churned' follows from it" in said


def test_the_job_trains_and_a_second_init_ignores_its_files(tmp_path, monkeypatch):
    job, _ = init(tmp_path, shop("{}_id".format, "{}_id".format), "csv")
    monkeypatch.chdir(tmp_path)
    shardsage.train("job.yaml", {"train.max_steps": 1, "model.dim": 8, "model.fanouts": [2]})
    (tmp_path / "README.txt").write_text("Our shop's tables.")
    (tmp_path / "logo.bin").write_bytes(bytes(100))
    for tables in (["."], sorted(path.name for path in tmp_path.glob("*.csv"))):
        result = CliRunner().invoke(app, ["init", *tables, "-o", (again := f"job{len(tables)}.yaml")])
        assert yaml.safe_load((tmp_path / again).read_text()) == job
        assert ("logo.bin" in result.stderr) == (tables == ["."])


@pytest.mark.parametrize("accounts", [{"accounts": {"id": range(100), "limit": pick(1, 99, 100)}}, {}])
def test_payments_are_events_and_questions(tmp_path, accounts):
    fraud = RNG.random(900) < 0.1
    payments = {"id": range(900), "payer": pick(0, 99, 900), "payee": pick(0, 99, 900), "time": days(900)}
    payments |= {"amount": RNG.random(900) + fraud / 2, "is_fraud": fraud, "chargeback_fee": RNG.random(900)}
    payments |= {"fraud_score": RNG.random(900), "desk": np.where(fraud, "review", None)}
    job, _ = init(tmp_path, {"payments": payments, **accounts})
    kind = "account" if accounts else "node"
    shared = {"path": "payments.parquet", "src": "payer", "dst": "payee", "src_type": kind, "dst_type": kind}
    shared |= {"timestamp": "time", "features": ["amount"]}
    assert job["edges"] == {"payments": shared}
    assert job["labels"] == {"is_fraud": shared | {"label": "is_fraud", "keep": ["id"]}}


def test_foreign_keys_by_their_values(tmp_path):
    codes, numbers = np.char.mod("P%03d", range(50)), np.arange(60) * 977 + 10_000
    tables = {
        "parts": {"sku": codes, "grams": pick(1, 50, 50)},
        "firms": {"id": numbers, "staff": pick(1, 30, 60)},
        "depots": {"id": range(1, 31), "docks": pick(1, 30, 30)},
        "supplies": {
            "what": RNG.choice(codes, 300),
            "who": RNG.choice(numbers, 300),
            "lane_id": pick(1, 30, 300),
        },
    }
    job, said = init(tmp_path, tables)
    assert ends(job) == {("part", "firm")}
    assert "'lane_id' has values like the ids of depot, which is taken for chance" in said
    assert "depots.parquet: no key joins it" in said


def test_bare_ends_go_to_the_key_that_fits_best(tmp_path):
    tables = {name: {"id": range(count)} for name, count in (("films", 50), ("fans", 200), ("tags", 20))}
    tables["likes"] = {"src": pick(0, 199, 900), "dst": pick(0, 49, 900)}
    tables["film-tag"] = {"src": pick(0, 15, 90), "dst": pick(0, 19, 90)}
    job, said = init(tmp_path, tables)
    assert (ends(job), job["train"]) == ({("fan", "film"), ("film", "tag")}, {"relation": "likes"})
    assert "It could also be fan" in said


def test_optional_keys_split_tables_and_more_about_a_node(tmp_path):
    bosses = pandas.array([None, None, *pick(0, 1, 28)], "Int64")
    mails = [{"sender": pick(0, 14, 50), "recipient": pick(15, 31, 50)} for _ in range(2)]
    tables = {"employees": {"id": range(30), "manager_id": bosses}, "mails-1": mails[0], "mails-2": mails[1]}
    tables["profiles"] = {"employee_id": range(30), "height": RNG.random(30)}
    tables["labels"] = {"id": range(30), "grade": pick(1, 3, 30)}
    job, _ = init(tmp_path, tables)
    assert ends(job) == {("employee", "employee"), ("profile", "employee")}
    assert job["labels"]["grade"]["type"] == "employee"
    counts = shardsage.ingest(tmp_path / "job.yaml")["ingest"]
    pairs = {pair for own in mails for pair in zip(*own.values(), strict=True)}
    assert counts["edges"] == 28 + 30 + len(pairs)


def test_undated_rows_reach_a_dated_question_only_through_dated_nodes(tmp_path):
    tables = {
        "races": {"race_id": range(20), "date": days(20)},
        "drivers": {"driver_id": range(9)},
        "teams": {"team_id": range(4)},
        "results": {"race_id": pick(0, 19, 99), "driver_id": pick(0, 8, 99), "team_id": pick(0, 3, 99)},
        "labels-win": {"driver_id": pick(0, 8, 50), "date": days(50), "label": pick(0, 1, 50)},
    }
    job, _ = init(tmp_path, tables)
    assert ends(job) == {("race", "driver"), ("race", "team")}
    assert (job["nodes"]["race"]["timestamp"], list(job["labels"])) == ("date", ["win"])


@pytest.mark.parametrize(
    ("asked", "label"),
    [
        ({"is_mule": pick(0, 1, 120)}, "is_mule"),
        ({"date": days(120), "spend_next_30d": RNG.random(120)}, "spend_next_30d"),
        ({"date": days(120, 2), "active": pick(0, 1, 120)}, "active"),
        ({"date": days(120), "is_mobile": pick(0, 1, 120)}, None),
    ],
)
def test_a_table_of_one_answer_needs_no_telling_name(tmp_path, asked, label):
    tables = {"shop_sellers": {"seller_id": range(120)}, "more": {"seller_id": range(120), **asked}}
    tables["posts"] = {"id": range(300), "seller_id": pick(0, 119, 300), "creation_date": days(300)}
    tables["likes"] = {"post_id": pick(0, 299, 500), "seller_id": pick(0, 119, 500)}
    job, _ = init(tmp_path, tables)
    assert [table["label"] for table in job.get("labels", {}).values()] == [label] * bool(label)
    assert set(job["nodes"]) == {"seller", "post", *["more"] * (not label)}
    assert ("timestamp" in job["edges"]["posts_seller"]) == ("date" in asked)


def test_what_only_one_class_has_is_its_outcome(tmp_path):
    label = pick(0, 1, 400)
    loans = {"id": range(400), "label": label, "paid_back": label * pick(0, 1, 400) * RNG.random(400)}
    loans["extras"] = (RNG.random(400) < 0.1 + 0.4 * label) * RNG.random(400)
    job, said = init(tmp_path, {"loans": loans, "edges": {"src": pick(0, 399, 50), "dst": pick(0, 399, 50)}})
    assert (features(job), "'paid_back': only rows with one value" in said) == ({"extras"}, True)


ORDERS = "user_id,item_id\n1,1\n2,1\n2,2\n3,2\n"


@pytest.mark.parametrize(
    ("name", "text", "note"),
    [
        (
            "users",
            "user_id,age\n1,30\n2,40\n2,41\n3,50\n",
            "'user_id' would be its key, but is empty or repeated",
        ),
        ("users", "Details,Values\nuser_id,age\n1,30\n2,40\n3,50\n", "second line looks like the header"),
        ("views", ORDERS.replace("1\n", "1.0\n").replace("2\n", "2.0\n"), "written like 1.0"),
        ("churn", "user_id,churned,split\n1,0,train\n2,1,holdout\n3,1,test\n", "has the split 'holdout'"),
        ("orders", f"{ORDERS}1,2,3\n", "orders.csv, line 6"),
    ],
)
def test_a_flaw_is_named(tmp_path, name, text, note):
    files = {"users": "user_id\n1\n2\n3\n", "items": "item_id\n1\n2\n", "orders": ORDERS, name: text}
    for stem, lines in files.items():
        (tmp_path / f"{stem}.csv").write_text(lines)
    assert note in CliRunner().invoke(app, ["init", str(tmp_path), "-o", f"{tmp_path}/job.yaml"]).stderr


def test_a_folder_of_like_files_is_one_table(tmp_path):
    (folder := tmp_path / "links").mkdir()
    job, _ = init(folder, {name: {"src": [1, 2], "dst": [3, 1]} for name in ("north", "south")})
    assert [table["path"] for table in job["edges"].values()] == [str(folder)]


def test_tables_that_nothing_joins_are_refused(tmp_path):
    tables = {"users": {"id": range(9)}, "items": {"id": range(9)}}
    with pytest.raises(shardsage.JobError, match=r"no edges.*named after user, but 100% of its values"):
        init(tmp_path, tables | {"views": {"user_id": pick(50, 60, 30), "item_id": pick(0, 8, 30)}})
    assert not (tmp_path / "job.yaml").exists()
