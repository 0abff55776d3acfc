"""What Hopper's plans must keep to, which no emulation would show."""

from dataclasses import replace
from itertools import islice

import pytest

from gradw.kernels.hopper import tensor_map, wgmma
from gradw.kernels.hopper.choice import ranked_schedules
from gradw.kernels.hopper.tiling import SHARED_BYTES, TMA_MOST_BOX
from tests.kernels import harness
from tests.kernels.nvidia_compiler import H100
from tests.kernels.problems import CHANNELS_LAST, HALF, make_problem, random_problems


@pytest.mark.parametrize("seed", range(harness.SCALE))
def test_plans_fit_the_hardware(seed):
    for problem in islice(random_problems(seed), 20):
        for schedule in ranked_schedules(problem, H100)[::7]:
            tiling, (launch, *_) = schedule.tiling, wgmma.plan(problem, H100, schedule).launches
            assert int(dict(launch.source.defines)["SHARED_BYTES"]) <= SHARED_BYTES
            assert tiling.operands.planes * (tiling.out_blocks + tiling.panels * tiling.panel_boxes) <= 32
            assert max(*tensor_map.x_map(tiling).box, *tensor_map.dy_map(tiling).box) <= TMA_MOST_BOX


@pytest.mark.parametrize("math", ["float32", "bf16x3", "tf32"])
def test_a_thin_product_is_one_launch_with_no_packed_copy(math):
    problem = make_problem(16384, (1, 2048, 8), order=CHANNELS_LAST, math=math)
    plan = wgmma.plans(replace(problem, bias="dy"), H100)[0]
    assert plan.settings.startswith("converted")
    assert len(plan.launches) == 1


@pytest.mark.parametrize(
    "layer",
    [
        make_problem(1, (1, 2048, 1000), dtypes=HALF, order=CHANNELS_LAST),
        make_problem(
            1, (1, 512, 512), (1, 14, 14), (1, 7, 7), kernel=(1, 3, 3), stride=(1, 2, 2), dtypes=HALF
        ),
    ],
    ids=["fc", "strided"],
)
def test_batch_sizes_share_a_few_programs(layer):
    plans = [wgmma.plans(replace(layer, samples=samples), H100)[0] for samples in range(1, 65)]
    assert len({source for plan in plans for source in plan.sources("sum")}) <= 8
