import pytest
import torch

from benchmarks import gpu, measure


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so():
    with pytest.raises(SystemExit, match="no GPU"):
        gpu.main([])


@pytest.mark.slow
def test_it_checks_every_aggregator_and_both_sides_learn(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(measure, "SCRATCH", tmp_path)
    gpu.main(["--cpu", "--nodes=3000", "--edges=60000", "--features=32", "--epochs=12", "--repeats=1"])
    rows = {
        cells[0]: cells[1:]
        for line in capsys.readouterr().out.splitlines()
        if (cells := line.strip("| ").split(" | "))
    }
    assert [rows[name][-1] for name in gpu.AGGREGATORS] == ["yes"] * len(gpu.AGGREGATORS)
    assert min(float(cell) for cell in rows["test accuracy"] if cell) > 0.1
