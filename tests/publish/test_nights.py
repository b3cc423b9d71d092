"""Any sequence of nights, backfills, replaces, retrains, rollbacks and prunes keeps the manual's promises."""

import shutil
import tempfile
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import shardsage
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.graphs import write
from tests.runs import assert_rows, latest, manifest, rows_of

FOLDERS = ["_cache", "_checkpoints", "_fingerprints", "_graph", "_lease", "_scratch", "_tables", "models"]
FOLDERS += ["changes", "embeddings", "evaluations", "recommendations", "reports"]
TURNS = st.integers(0, 5)


class Consumer:
    """docs/nightly.md's, as the first release described it: it knows the run's id and its model, no more."""

    def __init__(self, job):
        self.job, self.run, self.model, self.rows = job, None, None, {}

    def follow(self):
        out, run = Path(self.job["workdir"]), latest(self.job)
        found, rows = manifest(self.job, run), rows_of(out / "embeddings" / run)
        if found["model"] == self.model and found["changes"] and found["changes"]["since"] == self.run:
            for change in pq.read_table(out / "changes" / run / "node").to_pylist():
                if change["change"] == "deleted":
                    del self.rows[change["id"]]
                else:
                    self.rows[change["id"]] = rows[change["id"]]
        else:
            self.rows = dict(rows)
        self.run, self.model = run, found["model"]
        assert_rows(self.rows, rows)


class Nights(RuleBasedStateMachine):
    @initialize(keep=st.sampled_from([None, 2]))
    def first_night(self, keep):
        self.folder, self.rng = Path(tempfile.mkdtemp()), np.random.default_rng(0)
        self.out, self.day, self.models, self.files = self.folder / "out", 0, 0, 0
        self.job = {
            "workdir": str(self.out),
            "edges": {"link": {"path": str(self.folder / "edges")}},
            "graph": {"shards": 2},
            "model": {"dim": 4, "fanouts": [2], "id_embeddings": False},
            "train": {
                "max_steps": 1,
                "objective": "unsupervised",
                "precision": "fp32",
                "promotion_margin": None,
            },
            "publish": {"keep": keep, "max_shrink": 1, "max_drift": 2, "min_spread": 0},
        }
        self.consumer, self.mine, self.sent_to = Consumer(self.job), set(), []
        self.deliver(80)
        shardsage.train(self.job)
        self.embed(self.run_id(0))
        self.leave_files()

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    def run_id(self, day):
        return str(date(2027, 1, 10) + timedelta(day))

    def runs(self):
        return sorted(path.parent.name for path in self.out.glob("embeddings/*/_manifest.json"))

    def deliver(self, rows=3, *, withdraw=False):
        if withdraw and len(files := sorted(self.folder.glob("edges/*"))) > 1:
            files[1].unlink()
        self.files += 1
        src, dst = self.rng.integers(100, size=(2, rows))
        write(self.folder / f"edges/{self.files:03}.parquet", {"src": src, "dst": dst})

    def embed(self, run_id, **options):
        """The store and the rows are those of a workdir without a past."""
        shardsage.embed(self.job, run_id=run_id, **options)
        fresh = self.job | {"workdir": tempfile.mkdtemp(dir=self.folder)}
        expected = shardsage.embed(fresh, model=self.out)
        assert shardsage.status(self.job)["ingest"]["graph"] == expected["ingest"]["graph"]
        assert_rows(rows_of(self.out / "embeddings" / run_id), rows_of(expected["embed"]["path"]))

    @rule(withdraw=st.booleans(), since=st.sampled_from([None, "LATEST", "LATEST"]), reads=st.booleans())
    def night(self, withdraw, since, reads):
        self.deliver(withdraw=withdraw)
        self.day += 1
        self.embed(self.run_id(self.day), since=since)
        assert latest(self.job) == self.run_id(self.day)
        if reads:
            self.consumer.follow()

    @rule(days=st.integers(1, 3))
    def backfill(self, days):
        before, run_id = latest(self.job), self.run_id(-days)
        self.embed(run_id, since="LATEST", replace=True)
        assert latest(self.job) == max(before, run_id)

    @rule(turn=TURNS, since=st.sampled_from([None, "LATEST"]))
    def replace(self, turn, since):
        self.deliver()
        self.embed(
            [latest(self.job), *self.runs()[::-1]][turn % 3 % len(self.runs())], replace=True, since=since
        )

    @rule()
    def retrain(self):
        self.models += 1
        assert shardsage.train(self.job, {"seed": self.models})["train"]["current"]

    @rule(turn=TURNS, with_model=st.booleans(), reads=st.booleans())
    def roll_back(self, turn, with_model, reads):
        run = self.runs()[-1 - turn % len(self.runs())]
        assert shardsage.rollback(self.job, run, with_model=with_model)["rollback"]["run"] == latest(self.job)
        if reads:
            self.consumer.follow()

    @rule(keep=st.sampled_from([None, 2, 3]), models=st.booleans())
    def prune(self, keep, models):
        shardsage.prune(self.job, keep=keep, models=models)

    @rule()
    def leave_files(self):
        """Beside shardsage's own and among them, under names that are close to theirs."""
        run = latest(self.job)
        paths = [f"{folder}/{name}" for folder in FOLDERS for name in ("notes.json", "mine/000000.arrow")]
        paths += [
            f"{folder}/{run}/mine/part-00000.parquet" for folder in ("changes", "embeddings", "recommendations")
        ]
        paths = [self.out / path for path in (*paths, f"reports/{self.run_id(self.day + 1)}.html")]
        paths += [
            folder / "notes.txt" for folder in (*self.out.glob("_[cfg]*/*/"), *self.out.glob("models/*/"))
        ]
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True), path.write_text("mine")
        self.mine |= set(paths)

    @invariant()
    def the_users_files_are_untouched(self):
        assert all(path.read_text() == "mine" for path in self.mine)

    @invariant()
    def readers_keep_their_runs_and_models(self):
        self.sent_to = list(dict.fromkeys([latest(self.job), *self.sent_to]))
        for run in self.sent_to[:2]:
            shardsage.verify(self.job, run)
            assert (self.out / "models" / manifest(self.job, run)["model"] / "model.json").exists()


TestNights = Nights.TestCase
TestNights.settings = settings(max_examples=5, stateful_step_count=16, phases=[Phase.generate])
