from pathlib import Path

from tests.backends.harness import needs_mlir
from tests.ir.test_picture import needs_graphviz

MODULE = """\
!T = !torch.vtensor<[?,2],f32>
func.func @weights(%x: !T) -> !T {
  %w = torch.vtensor.literal(dense<[3.0, 5.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %true = torch.aten.eq.Tensor %x, %x : !T, !T -> !torch.vtensor<[?,2],i1>
  %y = torch.aten.mul.Tensor %true, %w : !torch.vtensor<[?,2],i1>, !torch.vtensor<[2],f32> -> !T
  return %y : !T
}
"""


@needs_mlir
def test_a_module_is_a_target_and_runs_with_its_own_weights(cli):
    Path("m.mlir").write_text(MODULE)
    assert "func @weights(%arg0: f32[m,2]{1,0}, %constant0: f32[2]{0})" in cli("dump m.mlir")
    Path("UPPER.MLIR").write_text(MODULE)
    assert "func @weights" in cli("dump UPPER.MLIR")
    assert 'loc("<stdin>":5)' in cli("dump -", MODULE)
    summary = cli("run m.mlir --backend mlir --device cpu --size m=7").splitlines()[1]
    assert summary.split() == ["result0", "f32[7,2]", "3", "5", "4", "0"]


@needs_mlir
def test_linalg_has_dynamic_sizes_unless_they_are_given(cli):
    assert "-> (tensor<?x16xbf16>, tensor<?x32xf8E4M3FN>)" in cli("dump scaled.fp8ir --emit linalg")
    fixed = cli("dump scaled.fp8ir --emit linalg --size m=3 --no-locations")
    assert "-> (tensor<3x16xbf16>, tensor<3x32xf8E4M3FN>)" in fixed and "?" not in fixed and "scaled.fp8ir" not in fixed
    assert "-> (tensor<5x4xf32>)" in cli("dump model.py:double --input f32[n,4] --size n=5 --emit linalg")


@needs_graphviz
def test_a_picture_before_and_after_the_passes(cli):
    before, after = cli("dump scaled.fp8ir --emit svg"), cli("dump scaled.fp8ir --emit svg --passes all")
    assert before.startswith("<svg") and "quantize" in before and "cluster" not in before
    assert "cluster" in after and "copy: relayout" in after
