"""Training on an OpenCL device."""

from contextlib import suppress
from dataclasses import fields
from functools import cached_property
from pathlib import Path

import numpy as np

from gradw.engine.dtypes import HOLDERS, Array, Floats
from gradw.engine.fit.table import Selection
from gradw.engine.fit.trainer import Batches, Doubles, Heads, Loaded, RuleSchedule, Storage, Totals
from gradw.engine.optimizers.table import OPTIMIZERS
from gradw.engine.step.backend import Choice
from gradw.engine.step.opencl_backend import OpenclBackend
from gradw.engine.step.work import CLIP_EPSILON
from gradw.engine.tensors import VALUES
from gradw.engine.threads import Tasks
from gradw.kernels.coefficients import MAX_SLOTS
from gradw.kernels.fit.plans import Launches, Setup
from gradw.kernels.problem import Math
from gradw.kernels.runtime.device import Device
from gradw.kernels.runtime.fit import COEFFICIENTS, DeviceHeads, DeviceRows
from gradw.kernels.runtime.pinned import BLOCK_BYTES
from gradw.kernels.runtime.transfer import Page, Staging

MOST_STEPS_AT_ONCE = 256
CPU_FLOPS_AT_ONCE, GPU_FLOPS_AT_ONCE = 2e10, 2e13
MOST_GENERAL_FLOPS = 2e5
"""The selector builds no fast CPU kernel for one small product, but thousands of steps repay the build."""
LEAST_STAGED_BYTES = 16 << 20
"""Less is uploaded in less time than it takes to pin the memory."""


class OpenclTrainer:
    def __init__(self, backend: OpenclBackend, setup: Setup, rules: RuleSchedule, math: Math) -> None:
        self._device = device = backend.device
        self._setup = setup = setup.for_device(device.traits, math)
        self._rules = rules
        row = OPTIMIZERS[rules.first[0][0].name]
        self._parts = (VALUES, *row.slots, *[""] * (MAX_SLOTS - len(row.slots)))
        self._staging = Staging(device) if backend.is_gpu else None
        self.resident_bytes = min(device.traits.max_buffer_bytes, _usable_memory(device) // 2)
        flops = GPU_FLOPS_AT_ONCE if backend.is_gpu else CPU_FLOPS_AT_ONCE
        self.steps_at_once = int(np.clip(flops / (2 * setup.forward().flops), 1, MOST_STEPS_AT_ONCE))
        self.choices: dict[str, Choice] = {}
        self._backend, self._rule = backend, row.device_rule

    @cached_property
    def _heads(self) -> DeviceHeads:
        """Made at first use, so that the kernels are chosen and built while threads read the data."""
        setup, plan = self._setup, self._backend.plan
        is_worth_building = not self._backend.is_gpu and setup.forward().flops > MOST_GENERAL_FLOPS
        family = "cpu_vector" if is_worth_building else None
        forward, self.choices["forward"] = plan(setup.forward(), family=family)
        backward, self.choices["backward"] = plan(setup.backward(), family=family)
        launches = Launches(setup, self._device.traits, self._rule)
        return DeviceHeads(self._device, setup, launches, (forward.plan, backward.plan), CLIP_EPSILON)

    def storage(self, nbytes: int) -> Storage:
        if self._staging and nbytes >= LEAST_STAGED_BYTES:
            return _StagedStorage(self._device, self._staging, nbytes)
        return _PageStorage(self._device, nbytes)

    def write(self, heads: Heads) -> None:
        self._heads.write(
            *(
                [np.asarray(arrays[part], np.float32) if part in arrays else None for part in self._parts]
                for arrays in heads
            )
        )

    def read(self) -> Heads:
        setup = self._setup
        shapes = (setup.rates, setup.outputs, setup.features), (setup.rates, setup.outputs)
        return Heads(
            *(
                {part: a.reshape(shape) for part, a in zip(self._parts, arrays, strict=True) if a is not None}
                for arrays, shape in zip(self._heads.read(), shapes, strict=True)
            )
        )

    def moments(self, data: Loaded, first: int, count: int) -> Array:
        return self._heads.moments(data.features.buffer, first, count)

    def standardize(self, means: Floats, scales: Floats) -> None:
        self._heads.standardize(means, scales)

    def train(self, data: Loaded, batches: Batches, first_step: int, scales: Doubles) -> Totals:
        return self._run(data, batches, self._coefficients(first_step, scales))

    def evaluate(self, data: Loaded, batches: Batches) -> Totals:
        return self._run(data, batches, None)

    def products(self, data: Loaded, batch: Batches) -> Array:
        self.evaluate(data, batch)
        return self._heads.last_products()

    def _run(self, data: Loaded, batches: Batches, table: Array | None) -> Totals:
        rows = DeviceRows(data.features.buffer, data.targets.buffer, data.target_width)
        return Totals(*self._heads.run(rows, batches, table).sum(axis=0, dtype=np.float64).T)

    def _coefficients(self, first_step: int, scales: Doubles) -> Array:
        """By step, rate and parameter. Working them out one by one would take longer than the steps."""
        table = np.zeros((len(scales), self._setup.rates, 2), COEFFICIENTS)
        steps = np.arange(first_step, first_step + len(scales))
        for part in (slice(0, 1), slice(1, None)) if first_step == 0 else (slice(None),):
            for rate, parameter in np.ndindex(self._setup.rates, len(self._rules.first[0])):
                coefficients = self._rules.rule(rate, parameter, steps[part]).on_device().coefficients
                for field in fields(coefficients):
                    table[field.name][part, rate, parameter] = getattr(coefficients, field.name)
        table["scale"] = scales[:, None, None] * self._setup.gradient_scale
        return table


class _PageStorage:
    def __init__(self, device: Device, nbytes: int) -> None:
        self._page = Page(device, nbytes, pinned=False)
        self.buffer = self._page.buffer

    def fill(self, source: Selection, tasks: Tasks) -> None:
        source.read_into(self._page.host, tasks)

    def wait(self) -> None:
        self._page.upload(self._page.host.size)
        self._page.wait()


class _StagedStorage:
    """Threads read through pinned memory, so the host never holds it all."""

    def __init__(self, device: Device, staging: Staging, nbytes: int) -> None:
        self.buffer = device.allocate(nbytes)
        self._staging = staging

    def fill(self, source: Selection, tasks: Tasks) -> None:
        holder = HOLDERS[source.dtype]
        nbytes = source.size * holder.itemsize

        def send(offset: int) -> None:
            def read(pinned: Array) -> None:
                source.read_flat(offset // holder.itemsize, pinned.view(holder))

            self._staging.send(read, min(BLOCK_BYTES, nbytes - offset), self.buffer, offset)

        source.share_out(send, range(0, nbytes, BLOCK_BYTES), tasks)

    def wait(self) -> None:
        self._staging.wait()


def _usable_memory(device: Device) -> int:
    """A CPU's driver reports the machine's memory, even where a container or a job may use less."""
    limits = [device.traits.memory_bytes]
    if device.traits.is_cpu:
        with suppress(OSError):
            group = Path(Path("/proc/self/cgroup").read_text().splitlines()[-1].split(":", 2)[2])
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # "max" means no limit.
                    limits.append(int(Path(f"/sys/fs/cgroup{folder}/memory.max").read_text()))
    return min(limits)
