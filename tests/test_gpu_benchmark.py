import pytest
import torch

from benchmarks import gpu, measure


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so():
    with pytest.raises(SystemExit, match="no GPU"):
        gpu.main([])


@pytest.mark.slow
def test_it_checks_every_aggregator(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(measure, "SCRATCH", tmp_path)
    gpu.main(["--cpu", "--repeats=0"])
    rows = {
        cells[0]: cells[1:]
        for line in capsys.readouterr().out.splitlines()
        if (cells := line.strip("| ").split(" | "))
    }
    assert [rows[name][-1] for name in gpu.AGGREGATORS] == ["yes"] * len(gpu.AGGREGATORS)
