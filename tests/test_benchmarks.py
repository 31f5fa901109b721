import re
from functools import partial

import pytest
import torch

import fp8ir
from benchmarks import host, report, suite, torch_backend, unseen, workloads
from benchmarks.recorded import COMPILERS, LIBRARIES, RECORDED, is_right

ROWS = {
    "decode/gelu_8x768": {"floor": 1.6, "fp8ir": {"gpu": 5.0, "call": 20.0, "snr": 50}},
    "prefill/gelu_512x768": {"floor": 3.0, "inductor": {"gpu": 30.0}, "fp8ir": {"gpu": 15.0, "snr": 50}},
    "gemm/32x128x64": {"floor": 0.0, "fp8ir": {"gpu": 1.0, "snr": 50}},
    "prefill/quick_gelu_2x257x1024": {"floor": 4.0, "eager": {"gpu": 80.0}, "fp8ir": {"gpu": 16.0, "snr": 50}},
}


def test_every_workload_has_a_target_or_a_neighbour_of_its_family():
    assert list(RECORDED) == list(workloads.WORKLOADS)
    assert set(unseen.NEIGHBOURS.values()) <= set(RECORDED)
    assert all(name.split("/")[0] == other.split("/")[0] for name, other in unseen.NEIGHBOURS.items())


@pytest.mark.parametrize("name", suite.WORKLOADS)
def test_a_workload_has_shapes_that_eager_accepts(name):
    fn, args, _ = suite.WORKLOADS[name]("meta")
    results = fn(*args)
    assert all(result.numel() for result in ([results] if torch.is_tensor(results) else results))


def test_measuring_a_workload(device):
    row = suite.measure(partial(workloads.add_norm_quant, 16, 4096), ["eager", "fp8ir"], device, with_kernels=True)
    assert is_right("rows/small", row) and row["eager"]["snr"] == 99
    assert row["floor"] == pytest.approx((16 * 4096 * 7 + 4096 * 6 + 16 * 4) / 3e6)
    assert len(row["fp8ir"]["kernels"]) == (device == "cuda")


def test_timing_the_torch_backend_beside_eager(device):
    line = torch_backend.describe("rows/small", partial(workloads.add_norm_quant, 2, 64), device)
    cells = re.findall(r"(\w+) (\S+)/(\S+) = (\S+)x", line)
    assert [kind for kind, *_ in cells] == ["loop", "gpu"][: 1 + (device == "cuda")]
    assert all(float(ours) / float(eager) == pytest.approx(float(ratio), abs=0.02) for _, ours, eager, ratio in cells)


def test_a_line_of_the_suite():
    figures = {"gpu": 5.0, "call": 20.0, "host": 18.0, "memory": 2e6, "snr": 50}
    line = suite.describe("decode/gelu_8x768", {"floor": 1.6, "fp8ir": figures, "ratio": 4.5})
    assert line.endswith("floor 1.6  fp8ir 5.0/20/18/2.0/50  => 4.50x (target 5.5)")


def test_the_tables_show_misses_and_wrong_results():
    lines = report.markdown(ROWS).splitlines()
    assert lines[0] == "2 fused workloads: 3.00x the best compiler, 2.54x the best of all peers."
    assert "| `decode/gelu_8x768` | 57.0 | 22.5 | 17.5 | **5.0** | 4.50x | 1.6 | 32% | 5.5 |" in lines
    assert "| `prefill/gelu_512x768` | 80.2 | 30.0 | 27.6 | **15.0** | 2.00x | 3.0 | 20% | 13 (missed) |" in lines
    assert "| `gemm/32x128x64` | 3.5 | 2.2 | - | failed or wrong | - | 0.0 | - | 1.8 (missed) |" in lines
    assert "| `prefill/quick_gelu_2x257x1024` | 80.0 | **16.0** | 5.00x | 4.0 | 25% | 20% |" in lines


def test_the_chart(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks.chart import draw

    draw(report.speedups(ROWS, COMPILERS), report.speedups(ROWS, LIBRARIES), [], tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text()
    assert "4.50x" in drawn and "gelu_512x768" in drawn and "32x128x64" not in drawn


def test_the_scaling_model_has_the_nodes_that_it_says():
    graph = fp8ir.parse(host.model_text(50))
    assert len(graph.nodes) - len(graph.params) == 50
