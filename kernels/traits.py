"""What kernel families may know of a device."""

from dataclasses import dataclass

import pyopencl as cl


@dataclass(frozen=True)
class Traits:
    is_cpu: bool
    compute_units: int
    clock_hz: float
    max_group_size: int
    local_bytes: int
    """As the driver reports it. NVIDIA's allows static arrays beyond this."""
    max_buffer_bytes: int
    memory_bytes: int
    nvidia_generation: int
    """The compute capability, such as 80 for Ampere and 90 for Hopper; 0 for other vendors."""
    vector_width: int = 1
    """The floats in one of the processor's vector registers."""

    @classmethod
    def of(cls, device: cl.Device) -> "Traits":
        generation = 0
        if "cl_nv_device_attribute_query" in device.extensions:
            generation = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
        return cls(
            is_cpu=not device.type & cl.device_type.GPU,
            compute_units=device.max_compute_units,
            clock_hz=device.max_clock_frequency * 1e6 or 1e9,  # A driver may not know it.
            max_group_size=device.max_work_group_size,
            local_bytes=device.local_mem_size,
            max_buffer_bytes=device.max_mem_alloc_size,
            memory_bytes=device.global_mem_size,
            nvidia_generation=generation,
            vector_width=device.preferred_vector_width_float,
        )

    @property
    def bytes_per_second(self) -> float:
        """A rough memory bandwidth. OpenCL reports none, so it follows from the class of the chip."""
        if self.is_cpu:
            return 20e9
        return self.compute_units * {80: 14e9, 90: 21e9}.get(self.nvidia_generation, 8e9)
