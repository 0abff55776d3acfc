"""What kernel families may know of a device."""

from dataclasses import dataclass, field

HOPPER_SHARED_BYTES = 200 << 10
"""Of a compute unit, for the `mma.sync` kernels. Static arrays may exceed what the driver reports there."""
H100_MEMORY_BYTES = 80 << 30
"""Hopper cards with more, such as the H200, also have faster memory."""


@dataclass(frozen=True)
class Traits:
    is_cpu: bool
    compute_units: int
    clock_hz: float
    max_group_size: int
    local_bytes: int
    """What a work-group may take. NVIDIA's driver allows static arrays beyond this on Hopper."""
    max_buffer_bytes: int
    memory_bytes: int
    nvidia_generation: int
    """The compute capability, such as 80 for Ampere and 90 for Hopper; 0 without NVIDIA's own driver."""
    vector_width: int = 1
    """The floats in one of the processor's vector registers."""
    nvidia_driver: int = 0
    """Its major version, such as 580."""
    compiler: str = field(default="", compare=False)
    """Names the device, its driver and its compiler in the keys of the cache."""

    def shared_bytes(self, occupancy: int) -> int:
        """The shared memory of each work-group, where a compute unit is to hold this many at once."""
        return HOPPER_SHARED_BYTES // occupancy if self.nvidia_generation == 90 else self.local_bytes

    @property
    def bytes_per_second(self) -> float:
        """A rough memory bandwidth. OpenCL reports none, so it follows from the class of the chip."""
        if self.is_cpu:
            return 20e9
        if self.nvidia_generation == 90 and self.memory_bytes > H100_MEMORY_BYTES:
            return self.compute_units * 30e9
        return self.compute_units * {80: 14e9, 90: 21e9}.get(self.nvidia_generation, 8e9)
