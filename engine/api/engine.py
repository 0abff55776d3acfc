"""Gradients and steps on arrays."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gradw.engine.api.device_parameters import DeviceParameters
from gradw.engine.api.layer import FittedLayers, Layer
from gradw.engine.api.tensors import Tensor
from gradw.engine.command.request import check_grad_scale
from gradw.engine.dtypes import Array
from gradw.engine.errors import DeviceError, InputError
from gradw.engine.frameworks import as_array
from gradw.engine.layers.layer import Box
from gradw.engine.optimizers.optimizer import Optimizer
from gradw.engine.optimizers.state import Parameter, State, resume
from gradw.engine.step import input_gradient
from gradw.engine.step.memory_output import MemoryOutput
from gradw.engine.step.opencl_backend import OpenclBackend
from gradw.engine.step.options import DeviceOptions
from gradw.engine.step.report import LayerReport
from gradw.engine.step.resident import ResidentStep
from gradw.engine.step.step import run_step
from gradw.engine.step.work import Step
from gradw.engine.tensors import GRAD, VALUES, read_floats
from gradw.kernels.problem import Math
from gradw.kernels.runtime import arrays
from gradw.kernels.runtime.arrays import DeviceArray, Queue
from gradw.kernels.runtime.device import DriverError

MOST_REMEMBERED_SHAPES = 256

_Reports = list[LayerReport] | Callable[[], list[LayerReport]]
"""Or a way to wait for them."""


class StepResult:
    def __init__(
        self,
        parameters: dict[str, Any],
        state: dict[str, State[Any]],
        layers: _Reports,
    ) -> None:
        self.parameters = parameters
        """All that were given, in their own types. Those that changed are new, unless it was in place."""
        self.state = state
        """For the next step."""
        self._layers = layers

    @cached_property
    def layers(self) -> list[LayerReport]:
        """For parameters on the device, reading this waits for the step, and raises its `NotFiniteError`."""
        return self._layers() if callable(self._layers) else self._layers

    def __repr__(self) -> str:
        return f"StepResult(layers={self.layers!r})"


class _Binding:
    """All that follows from a step's shapes."""

    def __init__(self, fitted: FittedLayers, options: DeviceOptions, all_on_device: bool) -> None:
        self.fitted = fitted
        self._options = options
        self._all_on_device = all_on_device

    @cached_property
    def resident(self) -> ResidentStep:
        backend = self._options.backend
        assert isinstance(backend, OpenclBackend)
        slice_bytes = 2 * backend.largest_buffer if self._all_on_device else self._options.slice_bytes
        return ResidentStep(backend, self.fitted.layers, slice_bytes)


class Engine:
    """An open device. The arguments are the flags of the same names, and `max_memory` is in bytes.

    `device` may also be a pyopencl queue. One engine serves one thread at a time.
    """

    def __init__(
        self,
        device: str | Queue = "auto",
        *,
        kernel: str | None = None,
        math: Math = "float32",
        max_memory: int | None = None,
    ) -> None:
        if isinstance(device, Queue):
            self._options = options = DeviceOptions("auto", kernel, math, max_memory)
            try:
                options.backend = OpenclBackend(arrays.device_of(device), kernel, math, options.note)
            except ValueError as reason:
                raise InputError(str(reason)) from None
        else:
            self._options = DeviceOptions(str(device), kernel, math, max_memory)
        self.device: str = self._options.backend.name
        self._bindings: dict[object, _Binding] = {}

    @property
    def queue(self) -> Queue:
        """The queue of all the engine's work, and of the device arrays that it returns."""
        return self._opencl.device.queue

    def to_device(self, array: Any) -> DeviceArray:
        with self._opencl.working():
            return arrays.to_device(self._opencl.device, as_array(array))

    def gradients(
        self, layers: Sequence[Layer], parameters: Mapping[str, Any] | None = None, *, grad_scale: float = 1.0
    ) -> dict[str, Any]:
        """By parameter. Only the parameters' shapes are read, and without them `kernel_size` stands in."""
        check_grad_scale(grad_scale)
        binding = self._bind(layers, None if parameters is None else _tensors(layers, parameters))
        step = Step(binding.fitted.layers, {}, grad_scale, records=(GRAD,))
        try:
            if not any(layer.tensors[1].on_device for layer in layers):
                run_step(step, self._options, output := MemoryOutput(step))
                return output.gradients()
            with self._opencl.working():
                shapes, device = step.shapes, self._opencl.device
                return {
                    path: arrays.new_array(device, shapes[path], np.dtype(np.float32), buffer)
                    for path, buffer in binding.resident.gradients(grad_scale).items()
                }
        finally:
            binding.fitted.detach()

    def input_gradient(self, layer: Layer, parameters: Mapping[str, Any]) -> Any:
        """The gradient at the layer's input, shaped like its activations."""
        tensors = _tensors([layer], parameters)
        binding = self._bind([layer], tensors)
        try:
            (fitted,) = binding.fitted.layers
            if not fitted.product_batches:
                raise InputError(f"a layer of the kind {layer.kind} has no gradient at its input")
            result = np.zeros(input_gradient.shape(fitted), np.float32)

            def add(box: Box, terms: Array) -> None:
                result[box] += terms

            weights = {layer.weights: read_floats(_parameter(tensors[layer.weights], None).tensor)}
            input_gradient.add_up(fitted, weights, self._options, add)
        finally:
            binding.fitted.detach()
        return self.to_device(result) if layer.tensors[1].on_device else result

    def step(
        self,
        layers: Sequence[Layer],
        parameters: Mapping[str, Any],
        optimizer: Optimizer,
        state: Mapping[str, State[Any]] | None = None,
        *,
        grad_scale: float = 1.0,
        in_place: bool = False,
    ) -> StepResult:
        """`state` is the previous result's. Only with `in_place` are given arrays changed."""
        check_grad_scale(grad_scale)
        tensors, states = _tensors(layers, parameters), state or {}
        used = {key: _parameter(tensor, states.get(key)) for key, tensor in tensors.items()}
        binding = self._bind(layers, tensors)
        try:
            updates = resume(optimizer, used, binding.fitted.biases)
            step = Step(binding.fitted.layers, updates, grad_scale, optimizer.clip_norm)
            if any(tensor.on_device for tensor in tensors.values()):
                result = self._step_on_device(step, tensors, binding, in_place)
            else:
                result = self._step_from_host(step, tensors, in_place)
        finally:
            binding.fitted.detach()
        new_parameters, new_states, reports = result
        return StepResult({**parameters, **new_parameters}, {**states, **new_states}, reports)

    def _step_from_host(self, step: Step, tensors: Mapping[str, Tensor], in_place: bool) -> "_Stepped":
        if in_place and (frozen := [key for key, tensor in tensors.items() if not tensor.is_writable]):
            raise InputError(
                f"the parameter {frozen[0]!r} cannot be updated in place: it is not writable memory"
            )
        output = MemoryOutput(step)
        reports = run_step(step, self._options, output)
        new = {key: tensors[key].like_given(parts[VALUES], in_place) for key, parts in output.arrays.items()}
        return new, output.states(), reports

    def _step_on_device(
        self, step: Step, tensors: Mapping[str, Tensor], binding: _Binding, in_place: bool
    ) -> "_Stepped":
        try:
            new, states, transitions = self._device_parameters.allocate(step, tensors, in_place)
            return new, states, binding.resident.run(step, transitions, in_place)
        except DriverError as error:
            raise self._opencl.failure(error) from error

    @cached_property
    def _opencl(self) -> OpenclBackend:
        if not isinstance(backend := self._options.backend, OpenclBackend):
            raise DeviceError("the device numpy holds no device arrays; choose an OpenCL device")
        return backend

    @cached_property
    def _device_parameters(self) -> DeviceParameters:
        return DeviceParameters(self._opencl.device)

    def _bind(self, layers: Sequence[Layer], tensors: Mapping[str, Tensor] | None) -> _Binding:
        """With the batches attached."""
        shapes = None if tensors is None else {key: tensor.shape for key, tensor in tensors.items()}
        key = tuple([layer.signature for layer in layers]), shapes and tuple(shapes.values())
        if (binding := self._bindings.get(key)) is None:
            if len(self._bindings) >= MOST_REMEMBERED_SHAPES:
                del self._bindings[next(iter(self._bindings))]
            all_on_device = all(tensor.on_device for layer in layers for tensor in layer.tensors if tensor)
            binding = self._bindings[key] = _Binding(
                FittedLayers(layers, shapes), self._options, all_on_device
            )
        binding.fitted.attach(layers)
        return binding


_Stepped = tuple[dict[str, Any], dict[str, State[Any]], _Reports]


def _tensors(layers: Sequence[Layer], parameters: Mapping[str, Any]) -> dict[str, Tensor]:
    """The parameters that the layers name."""
    tensors = {}
    for layer in layers:
        for key in (layer.weights, layer.bias):
            if key is None or key in tensors:
                continue
            if key not in parameters:
                raise InputError(f"there is no parameter {key!r} among {', '.join(parameters) or 'none'}")
            tensors[key] = Tensor(parameters[key])
            if 0 in tensors[key].shape:
                raise InputError(f"the parameter {key!r} is empty")
    return tensors


def _parameter(tensor: Tensor, state: State[Any] | None) -> Parameter:
    if tensor.array.dtype.kind in "iub":
        raise InputError(f"a parameter of {tensor.array.dtype} cannot take an update; make it floating point")
    if state is None:
        return Parameter(tensor)
    slots = {name: Tensor(slot) for name, slot in state.slots.items()}
    for slot in slots.values():
        if slot.shape != tensor.shape or not (slot.dtype == "float32" and slot.is_plain):
            raise InputError(
                f"the state of a parameter of shape {tensor.shape} must be float32, of that shape"
            )
    return Parameter(tensor, State(state.optimizer, state.step, slots, state.settings))
