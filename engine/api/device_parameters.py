"""The device arrays that a step reads its parameters and state from, and those that it leaves them in."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from gradw.engine.api.tensors import Tensor
from gradw.engine.dtypes import HOLDERS
from gradw.engine.errors import InputError
from gradw.engine.optimizers.state import MASTER, State, Update
from gradw.engine.optimizers.table import OPTIMIZERS
from gradw.engine.step.resident import Transition
from gradw.engine.step.work import Step
from gradw.kernels.runtime import arrays
from gradw.kernels.runtime.arrays import DeviceArray
from gradw.kernels.runtime.device import Buffer, Device
from gradw.kernels.runtime.epilogues import ParameterBuffers


class DeviceParameters:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._pattern = lru_cache(maxsize=4096)(self._new_pattern)

    def allocate(
        self, step: Step, tensors: Mapping[str, Tensor], in_place: bool
    ) -> tuple[dict[str, Any], dict[str, State[Any]], dict[str, Transition]]:
        """The next parameters and states, whose values the step is yet to write, and their buffers."""
        parameters, states, transitions = {}, {}, {}
        for key, update in step.updates.items():
            tensor = tensors[key]
            if not (tensor.on_device and tensor.is_plain):
                raise InputError(
                    f"the parameter {key!r} must be a device array of float32, float16 or bfloat16, since the"
                    " step's parameters are on the device; `engine.to_device` makes one"
                )
            pattern = self._pattern(tensor.shape, tensor.array.dtype)
            parameters[key] = values = _writable(tensor) if in_place else arrays.empty_like(pattern)
            slots, olds, news = self._slots(update, in_place)
            states[key] = update.next_state(slots)
            transitions[key] = Transition(
                ParameterBuffers(tensor.buffer(self._device), *olds),
                ParameterBuffers(values.base_data, *news),
            )
        return parameters, states, transitions

    def _slots(
        self, update: Update, in_place: bool
    ) -> tuple[dict[str, Any], list[Buffer | None], list[Buffer | None]]:
        """The buffers are in the order of `ParameterBuffers`."""
        held: dict[str, Any] = (
            {**update.slots, MASTER: update.master} if update.keeps_master else update.slots
        )
        pattern = self._pattern(update.tensor.shape, HOLDERS["float32"])
        slots, olds, news = {}, [], []
        for name in (MASTER, *OPTIMIZERS[update.rule.name].slots):
            old = new = None
            if name in held:
                tensor = held[name]
                stays = in_place and tensor is not None and tensor.on_device
                slots[name] = array = _writable(tensor) if stays else arrays.empty_like(pattern)
                old, new = None if tensor is None else tensor.buffer(self._device), array.base_data
            olds.append(old)
            news.append(new)
        return slots, olds, news

    def _new_pattern(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        """Only for `empty_like`, so it holds a token buffer."""
        return arrays.new_array(self._device, shape, dtype, self._device.allocate(1))


def _writable(tensor: Tensor) -> Any:
    if tensor.array.offset:
        raise InputError("a view that starts inside another device array cannot be updated in place")
    return tensor.array
