"""One holder for each role, and no write by a command that lost its lease."""

import pickle
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from shardsage import RunError, storage
from shardsage.storage import lease
from shardsage.storage.lease import Lease
from shardsage.storage.workdir import Workdir


@pytest.fixture(params=["disk", "bucket"])
def url(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(lease, "EXPIRY_BEATS", 10_000)
    return str(tmp_path / "josé") if request.param == "disk" else f"memory://{uuid.uuid4().hex}/josé"


def take_over(url, stalled, role):
    """As if the holder's process stood still."""
    with pytest.MonkeyPatch.context() as patch, Lease(url) as other:
        patch.setattr(stalled, "_beat", lambda: None)
        patch.setattr(lease, "EXPIRY_BEATS", 2)
        other.take(role, wait=True)


def test_a_role_has_one_holder_and_other_roles_are_free(url):
    with Lease(url) as first, Lease(url) as second:
        first.take("train"), second.take("publish"), first.pin("0123456789abcdef")
        with pytest.raises(RunError, match=r"Another job is writing .* \(process \d+ on .*training"):
            second.take("train")
        assert second.others() == {"train", "0123456789abcdef"}
    assert not storage.children(f"{url}/_lease")


def test_commands_that_start_together_take_turns(url):
    inside, together = [], threading.Barrier(4)

    def command(_):
        with Lease(url) as own:
            together.wait()
            with own.holding("store"):
                inside.append(own)
                time.sleep(0.01)
                return inside.pop() is own and not inside

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(command, range(4)))


def test_a_late_heartbeat_revives_no_lease(url):
    with Lease(url) as stalled:
        stalled.take("publish")
        workdir = Workdir(url, stalled)
        workdir.runs.point_at("a")
        take_over(url, stalled, "publish")  # and that one has ended too
        stalled._beat()
        for write in (
            pickle.loads(pickle.dumps(stalled.check)),
            lambda: workdir.runs.point_at("b"),
            lambda: workdir.delete([workdir.runs.entry("LATEST")], url),
            lambda: workdir.clear(f"{url}/_cache"),
            lambda: stalled.take("store"),
        ):
            with pytest.raises(RunError, match="took over"):
                write()
    assert workdir.runs.current() == "a"


def test_a_takeover_between_the_check_and_the_write_stops_the_write(url, monkeypatch):
    move = storage.move
    with Lease(url) as stalled:
        stalled.take("publish")
        monkeypatch.setattr(storage, "move", lambda *urls: take_over(url, stalled, "publish") or move(*urls))
        with pytest.raises(RunError, match="took over"):
            Workdir(url, stalled).runs.point_at("late")
    assert Workdir(url).runs.current() is None


def test_a_request_that_hangs_holds_up_no_later_heartbeat(url, monkeypatch):
    answered, write_bytes, hung = threading.Event(), storage.write_bytes, []

    def hanging(file, *arguments, **options):
        if file.endswith(".beat") and first._id in file and not hung:
            hung.append(file), answered.wait(60)
        write_bytes(file, *arguments, **options)

    first = Lease(url)
    monkeypatch.setattr(storage, "write_bytes", hanging)
    with first, Lease(url) as second:
        first.take("publish")
        with pytest.raises(RunError, match="Another job is writing"):
            second.take("publish")
        assert hung
        answered.set()
