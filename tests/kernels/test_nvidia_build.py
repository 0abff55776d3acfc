"""The real PTX, which the twins replace in every other test where there is no GPU."""

import pytest

from tests.kernels import harness, nvidia_compiler
from tests.kernels.nvidia_compiler import A100, H100
from tests.kernels.problems import make_problem, usual_layers

OWN_PROBLEMS = {
    "thin": make_problem(4096, (1, 1024, 8), bias="dy"),
    "gpu_small": make_problem(6, (1, 5, 3)),
    "windowed": usual_layers("float16", "first")[0],
}
"""For the families that take none of the usual layers with channels last."""


@pytest.mark.skipif(not nvidia_compiler.AVAILABLE, reason="needs clang-14, libclc-14 and ptxas")
@pytest.mark.parametrize("family", harness.GPU_FAMILIES)
@pytest.mark.slow
def test_the_kernels_assemble_for_the_oldest_card_that_gets_them(family, tmp_path):
    traits, architecture = (H100, "sm_90a") if family in ("wgmma", "windowed") else (A100, "sm_80")
    if family in OWN_PROBLEMS:
        plan = harness.best_plan(family, OWN_PROBLEMS[family], traits)
    else:
        _, plan = harness.favourite_case(family, traits, "float16", "last", samples_of=lambda layer: 64)
    for source in plan.sources("sgd"):
        usage = nvidia_compiler.assemble(source, tmp_path, architecture)
        assert usage.spilled_bytes < 256, f"{source.file} keeps its sums in memory"
