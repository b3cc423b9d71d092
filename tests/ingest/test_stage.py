"""An ingest goes on where a killed one stopped."""

import pytest
import shardsage
from shardsage.ingest import edges as edge_tasks
from shardsage.store import exchange
from shardsage.tables import reading as reading


@pytest.mark.parametrize("most_direct", [1, exchange.MAX_DIRECT])
def test_a_killed_ingest_reads_no_finished_piece_again(job, monkeypatch, most_direct):
    monkeypatch.setattr(exchange, "MAX_DIRECT", most_direct)
    expected = shardsage.ingest(job | {"workdir": job["workdir"] + "2"})["ingest"]["graph"]
    build = edge_tasks.build_part
    with monkeypatch.context() as patch:
        patch.setattr(edge_tasks, "build_part", lambda *on: build(*on) if on[-1] < 2 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            shardsage.ingest(job)
    batches = reading.Piece.batches
    monkeypatch.setattr(
        reading.Piece, "batches", lambda *on, brief=False: batches(*on, brief=brief) if brief else 1 / 0
    )
    monkeypatch.setattr(edge_tasks, "build_part", lambda *on: build(*on) if on[-1] >= 2 else 1 / 0)
    assert shardsage.ingest(job)["ingest"]["graph"] == expected
