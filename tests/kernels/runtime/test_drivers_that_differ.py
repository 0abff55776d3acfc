"""Drivers that miscompile, refuse a launch, or only bear NVIDIA's name."""

from dataclasses import replace
from types import SimpleNamespace

import pyopencl as cl
import pytest

from gradw.kernels import selector
from gradw.kernels.runtime import selection
from gradw.kernels.runtime.properties import NVIDIA_PLATFORM, POCL_PLATFORM, traits_of
from tests.kernels import harness
from tests.kernels.nvidia_compiler import A100, H100
from tests.kernels.problems import make_problem, usual_layers

DENSE = usual_layers("float16", "last")[0]


def card(platform, driver):
    return SimpleNamespace(
        platform=SimpleNamespace(name=platform, version="OpenCL 3.0"),
        name="NVIDIA H100",
        vendor="NVIDIA Corporation",
        extensions="cl_nv_device_attribute_query",
        driver_version=driver,
        compute_capability_major_nv=9,
        compute_capability_minor_nv=0,
        type=cl.device_type.GPU,
        max_compute_units=132,
        max_clock_frequency=1980,
        max_work_group_size=1024,
        local_mem_size=48 << 10,
        max_mem_alloc_size=19 << 30,
        global_mem_size=79 << 30,
        preferred_vector_width_float=1,
    )


def test_the_tests_h100_is_what_its_driver_reports():
    assert traits_of(card(NVIDIA_PLATFORM, "580.95.05")) == H100


@pytest.mark.parametrize(("driver", "works"), [("545.23.08", False), ("550.54.15", False), ("555.42", True)])
def test_wgmma_is_declined_before_cuda_12_5(driver, works):
    offered, verdicts = selector.offers(DENSE, traits_of(card(NVIDIA_PLATFORM, driver)))
    assert ("wgmma" in offered) == works and "mma" in offered
    assert works or "wrong strides; it needs 555 or later" in verdicts["wgmma"]


def test_pocl_on_an_nvidia_card_gets_no_inline_ptx():
    traits = traits_of(card(POCL_PLATFORM, "6.0"))
    offered, _ = selector.offers(DENSE, traits)
    assert traits.nvidia_generation == 0 and not offered.keys() & {"wgmma", "windowed", "mma", "gathered"}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_mma_leaves_the_driver_some_shared_memory(dtype):
    for plan in selector.FAMILIES["mma"](usual_layers(dtype, "last")[0], A100):
        (launch,) = (launch for launch in plan.launches if launch.name == "mma_gradient")
        macros = {name: int(value) for name, value in launch.source.defines if value.isdecimal()}
        channels = macros["TILE_ROWS"] * macros["DY_PIECES"] + macros["TILE_COLUMNS"] * macros["X_PIECES"]
        assert 2 * channels * macros["DEPTH"] * macros["STAGES"] <= (48 << 10) - 4


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        ({"group_size": (1 << 20,)}, "tiled may have only|INVALID_WORK"),
        ({"arguments": ()}, "INVALID_KERNEL_ARGS"),
    ],
)
def test_the_next_plan_runs_after_a_launch_that_fails(spoil, complaint, monkeypatch):
    device, problem = harness.native("auto"), make_problem(6, (1, 5, 3))
    plan = harness.best_plan("tiled", problem, device.traits)
    first = replace(plan.launches[0], source=plan.launches[0].source.defining(SPOILT=1), **spoil)
    failing = replace(plan, kernel="failing", seconds=1e-9, launches=(first,))
    monkeypatch.setitem(selector.FAMILIES, "failing", lambda problem, traits: [failing])
    monkeypatch.setattr(selector, "GENERAL", frozenset())
    chosen = selection.select(problem, device)
    assert chosen.plan.kernel != "failing"
    assert any(text in chosen.verdicts["failing"] for text in complaint.split("|"))
    harness.assert_exact(device, chosen.plan, problem)
