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
            old = tensor.buffer(self._device)
            parameters[key], new = self._next(tensor, old, tensor.array.dtype, in_place)
            slots, old_slots, new_slots = self._slots(update, in_place)
            states[key] = update.next_state(slots)
            transitions[key] = Transition(
                ParameterBuffers(old, *old_slots), ParameterBuffers(new, *new_slots)
            )
        return parameters, states, transitions

    def _slots(
        self, update: Update, in_place: bool
    ) -> tuple[dict[str, Any], list[Buffer | None], list[Buffer | None]]:
        """The buffers are in the order of `ParameterBuffers`."""
        held: dict[str, Any] = (
            {**update.slots, MASTER: update.master} if update.keeps_master else update.slots
        )
        slots, olds, news = {}, [], []
        for name in (MASTER, *OPTIMIZERS[update.rule.name].slots):
            old = new = None
            if tensor := held.get(name):
                old = tensor.buffer(self._device)
                slots[name], new = self._next(tensor, old, HOLDERS["float32"], in_place and tensor.on_device)
            elif name in held:
                slots[name], new = self._empty(update.tensor.shape, HOLDERS["float32"])
            olds.append(old)
            news.append(new)
        return slots, olds, news

    def _next(
        self, tensor: Tensor, old: Buffer, dtype: np.dtype[Any], in_place: bool
    ) -> tuple[DeviceArray, Buffer]:
        if not in_place:
            return self._empty(tensor.shape, dtype)
        if tensor.array.offset:
            raise InputError("a view that starts inside another device array cannot be updated in place")
        return tensor.array, old

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[DeviceArray, Any]:
        array = arrays.empty_like(self._pattern(shape, dtype))
        return array, array.base_data

    def _new_pattern(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        """Only for `empty_like`, so it holds a token buffer."""
        return arrays.new_array(self._device, shape, dtype, self._device.allocate(1))
