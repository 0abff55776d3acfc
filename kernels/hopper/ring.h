// A ring of STAGES buffers in local memory, which the copy engine fills and the multiplying warps drain.

typedef struct {
    __local ulong *filled, *drained;  // an mbarrier for each stage
    int stage;
    uint lap;
} Ring;

// Stands at the top of a kernel, and needs a barrier after it.
#define DECLARE_RING(name)                      \
    __local ulong name##_barriers[2 * STAGES]; \
    Ring name = open_ring(name##_barriers)

INLINE Ring open_ring(__local ulong *barriers) {
    int thread = get_local_id(0), arrivals = thread < STAGES ? 1 : MULTIPLIERS / 32;
    if (thread < 2 * STAGES)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barriers + thread)), "r"(arrivals) : "memory");
    return (Ring){barriers, barriers + STAGES, 0, 0};
}

INLINE void advance_ring(Ring *ring) {
    if (++ring->stage < STAGES) return;
    ring->stage = 0;
    ring->lap ^= 1;
}

INLINE void await_lap(__local ulong *mbarrier, uint lap) {
    uint over;
    do
        asm volatile("{ .reg .pred over; mbarrier.try_wait.parity.shared::cta.b64 over, [%1], %2; selp.u32 %0, 1, 0, over; }"
                     : "=r"(over) : "r"(shared_address(mbarrier)), "r"(lap) : "memory");
    while (!over);
}

// Before a thread's first use of a tensor map that another kernel wrote. A prefetch after it costs 1 to 2 us.
INLINE void acquire_map(const __global uchar *map) {
    asm volatile("//sm90a fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"((ulong)map) : "memory");
}

// Once the current stage is drained, starts the copy of a box into it. Box 0 announces the bytes of them all.
INLINE void load_box(Ring *ring, int box, int stage_bytes, __local uchar *to, const __global uchar *map, const int at[5]) {
    uint filled = shared_address(ring->filled + ring->stage);
    await_lap(ring->drained + ring->stage, ring->lap ^ 1);
    if (box == 0) asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(filled), "r"(stage_bytes) : "memory");
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
                 ::"r"(shared_address(to)), "l"((ulong)map), "r"(filled), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
                 : "memory");
}

INLINE void await_stage(Ring *ring) { await_lap(ring->filled + ring->stage, ring->lap); }

// This warp is done with the stage before the current one.
INLINE void release_previous_stage(Ring *ring) {
    __local ulong *drained = ring->drained + (ring->stage ? ring->stage : STAGES) - 1;
    if (get_local_id(0) % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(drained)) : "memory");
}
