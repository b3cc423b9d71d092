"""Tables that Spark wrote with its defaults go in, and Spark reads what comes out."""

import os
import subprocess
import sys

import pytest
import shardsage

from tests.graphs import open_store

TITLES = ['a 12" record', "one, two", "back\\slash", 'both \\ and ", too', "two\nlines", None]


@pytest.mark.slow
def test_with_real_spark(tmp_path):
    """The JVM runs where there is no network but loopback."""
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    local = {
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "localhost",
        "PYSPARK_PYTHON": sys.executable,
    }
    code = f"import os, {__name__} as test; os.chdir({str(tmp_path)!r}); test.round_trip()"
    subprocess.run([*isolated, sys.executable, "-c", code], env=os.environ | local, check=True, timeout=600)


def write_tables(spark):
    from pyspark.ml.linalg import Vectors

    vectors = [Vectors.sparse(4, {i % 4: i / 8}) if i % 2 else Vectors.dense(i, 0, 1, 0) for i in range(60)]
    rows = spark.createDataFrame(
        [(i, vectors[i], TITLES[i % 6]) for i in range(60)], ["id", "features", "title"]
    )
    nodes = rows.selectExpr(
        "cast(id AS decimal(38, 0)) AS id",
        "features",
        "title",
        "timestamp'9999-12-30 00:00:00Z' - make_interval(0, 0, 0, int(id)) AS valid_to",
        "if(id > 5, id / 7 * 1e-5, NULL) AS price",
        "id % 3 AS label",
    )
    nodes.write.partitionBy("label").parquet("nodes.parquet")
    nodes.drop("features").write.csv("nodes.csv")
    nodes.write.json("nodes.json")
    edges = spark.range(200, numPartitions=3).selectExpr("id % 60 AS src", "id * 7 % 59 AS dst")
    edges.write.parquet("edges.parquet")
    edges.write.csv("edges.csv")


def stored(nodes, edges, features, **keys):
    table = {"path": nodes, "features": features, "label": "label", **keys}
    layout = open_store({"workdir": "out", "nodes": {"n": table}, "edges": {"e": {"path": edges}}}).layout
    rows = [row for part in layout.parts for row in layout.nodes.read(part).to_pylist()]
    return {int(row["id"]): str([row["label"], *(row[f"feature:{name}"] for name in features)]) for row in rows}


def round_trip():
    from pyspark.sql import SparkSession

    spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", False).getOrCreate()
    write_tables(spark)
    plain = ["title", "valid_to", "price"]
    everything = stored("nodes.parquet", "edges.parquet", ["features", *plain])
    assert everything[3] == str([0, [0.0, 0.0, 0.0, 0.375], TITLES[3], [253401868800.0], [float("nan")]])
    assert stored("nodes.json", "edges.csv", ["features", *plain]) == everything
    from_csv = stored("nodes.csv", "edges.csv", plain, columns=["id", *plain, "label"])
    assert from_csv == stored("nodes.parquet", "edges.csv", plain)

    shardsage.init("nodes.parquet", "edges.csv")
    run = shardsage.run("job.yaml", {"train.epochs": 1}, run_id="2027-01-02")["embed"]["path"]
    shardsage.embed("job.yaml", run_id="2027-01-03", since="LATEST")
    published = spark.read.parquet(f"{run}/node")
    assert dict(published.dtypes)["id"] == "decimal(38,0)"
    assert dict(published.dtypes)["embedding"] == "array<float>"
    vectors = {int(row.id): row.embedding for row in published.collect()}
    assert sorted(vectors) == list(range(60))
    assert spark.read.parquet("out/embeddings/*/node").count() == 120
    assert spark.read.parquet("out/changes/2027-01-03/node").columns == ["id", "change"]
    timed = shardsage.embed("job.yaml", run_id="2027-01-04T03:00")["embed"]["path"]
    assert spark.read.parquet(f"{timed}/node").count() == 60
    spark.stop()
