"""Devices that fail, and a kernel cache that is shared, damaged or has no home."""

import json
import shutil
from ctypes import c_char_p, memmove
from pathlib import Path

import pyopencl
import pytest

from gradw.kernels.runtime import discovery, probe
from gradw.kernels.runtime.discovery import NVIDIA_LIBRARY
from tests.cli.files.counting import FLAGS, steps_taken, write_layer
from tests.cli.files.processes import Running, gradw, lose_home, obey_permissions, started_afresh

STEP = ("fc", "model.h5", *FLAGS[:-1], "--in-place", "--json")
WHEEL = Path(pyopencl.__file__).parent / ".libs"
ONLY_THE_WHEEL = {"OCL_ICD_VENDORS": next(WHEEL.glob("libpocl*"), ""), "GRADW_DEVICE": "auto"}
NO_DRIVER = {"OCL_ICD_VENDORS": "/no/such.icd", "OCL_ICD_FILENAMES": "", "GRADW_DEVICE": "auto"}

pytestmark = pytest.mark.skipif(not ONLY_THE_WHEEL["OCL_ICD_VENDORS"], reason="PoCL's wheel is not installed")


@pytest.fixture
def env(tmp_path):
    """An empty cache, and the same one device on any machine."""
    write_layer("model.h5")
    return ONLY_THE_WHEEL | {"XDG_CACHE_HOME": tmp_path / "cache"}


def check_fallback(reason, remedy, **options):
    ended = gradw(*STEP, **options)
    assert json.loads(ended.out)["device"] == "numpy" and steps_taken("model.h5") == 1
    assert ended.err.startswith("gradw: no GPU, so running on numpy") and reason in ended.err
    for device in ("gpu", "cpu"):
        assert "Traceback" not in gradw(*STEP, "--device", device, code=3, **options).err
    assert steps_taken("model.h5") == 1
    listing = gradw("devices", **options).out
    assert reason in listing and remedy in listing and "reference  (auto)" in listing


def test_no_driver(env):
    check_fallback("no OpenCL driver offers the CPU", "pocl-opencl-icd", env=env | NO_DRIVER)


def test_nvidias_library_without_an_icd_file(env, tmp_path):
    shutil.copy(next(WHEEL.glob("libOpenCL*")), NVIDIA_LIBRARY)  # Any library that loads will do.
    env |= NO_DRIVER | {"LD_LIBRARY_PATH": tmp_path}
    assert "no ICD file names it" in started_afresh(*STEP, "--device", "gpu", code=3, env=env).err
    assert "no ICD file names it" in started_afresh(*STEP, env=env).err and steps_taken("model.h5") == 1
    assert f"echo {NVIDIA_LIBRARY} > /etc/OpenCL/vendors/nvidia.icd" in started_afresh("devices", env=env).out


def test_no_linker(env, tmp_path):
    check_fallback("no working linker", "binutils", env=env | {"PATH": tmp_path})


def forget_the_processor():
    """Leaves the wheel as it starts on AMD's family 26."""
    (device,) = discovery.listed()
    name = c_char_p.from_address(device.int_ptr + probe.WHEEL_PROCESSOR_OFFSET)
    assert device.version.endswith(f"-{name.value.decode()}")
    memmove(name, b"generic\0", 8)


def test_the_wheel_runs_on_a_processor_that_it_does_not_know(env):
    gradw(*STEP, "--device", "cpu", "--verify", env=env, prepare=forget_the_processor)
    assert steps_taken("model.h5") == 1


def test_a_processor_that_pocl_refuses_is_found_once(env, tmp_path):
    """The stand-in prints what a PoCL does whose LLVM is too old."""
    stand_in = tmp_path / "python"
    stand_in.write_text(
        "#!/bin/sh\necho >> probes\necho \"error: unknown target CPU 'generic'\" >&2\nexit 1\n"
    )
    stand_in.chmod(0o755)
    check_fallback("too old for the processor", "pocl", env=env, python=stand_in)
    assert Path("probes").read_text() == "\n\n"  # The first step's, and that of `gradw devices`.


@pytest.mark.slow
def test_cold_starts_without_a_writable_home_share_a_cache_that_mends_itself(env, tmp_path):
    """One test, because each cold start takes seconds."""
    (home := tmp_path / "home").mkdir(0o555)
    (temporary := tmp_path / "tmp").mkdir()
    env |= {"HOME": home, "XDG_CACHE_HOME": "", "TMPDIR": temporary, "GRADW_DEVICE": "cpu"}
    layers = [write_layer(f"{index}.h5") for index in range(8)]
    runs = [Running(("fc", layer, *STEP[2:]), env=env, prepare=obey_permissions) for layer in layers]
    assert [running.wait().code for running in runs] == [0] * 8
    assert list(map(steps_taken, layers)) == [1] * 8 and not any(home.iterdir())

    entries = sorted(temporary.glob("gradw-*/kernels/*"))
    written = [path.stat().st_mtime_ns for path in entries]
    # A warm run neither compiles nor starts a second process to check the device.
    gradw(*STEP, env=env, prepare=obey_permissions, python="/bin/false")
    assert len(entries) > 1 and [path.stat().st_mtime_ns for path in entries] == written

    damaged = {path: path.read_bytes()[: path.stat().st_size // 2] + b"\xff" * 40 for path in entries}
    for path, content in damaged.items():
        path.write_bytes(content)
    gradw(*STEP, env=env, prepare=obey_permissions)
    assert steps_taken("model.h5") == 2
    assert all(path.read_bytes() != content for path, content in damaged.items())


def test_a_user_without_any_home(env, tmp_path):
    env |= NO_DRIVER | {"HOME": "", "XDG_CACHE_HOME": "", "TMPDIR": tmp_path}
    gradw(*STEP, env=env, prepare=lose_home)
    assert steps_taken("model.h5") == 1 and not Path("~").exists()


def test_the_index_that_devices_prints_selects_that_device():
    write_layer("model.h5")
    report = json.loads(gradw("devices", "--json").out)
    index, devices = report["auto"], report["devices"]
    assert json.loads(gradw(*STEP, "--device", index).out)["device"] == devices[index]["name"]
    assert "gradw devices" in gradw(*STEP, "--device", len(devices), code=3).err
