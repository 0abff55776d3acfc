// A ring of stages in shared memory. Each has an mbarrier that says it is full, and one that says it is empty again.

typedef struct {
    __local ulong *full, *empty;
    int stages, stage;
    uint phase;
} Pipeline;

INLINE Pipeline pipeline_at(__local ulong *mbarriers, int stages) { return (Pipeline){mbarriers, mbarriers + stages, stages, 0, 0}; }

INLINE void init_mbarrier(__local ulong *mbarrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(mbarrier)), "r"(arrivals) : "memory");
}

// For the consumers, with a barrier after it. A stage is full after `fillers` arrivals, and empty after `readers`.
// The warps share out the mbarriers, since one warp's lanes would initialise them one by one.
INLINE void open_pipeline(Pipeline pipeline, int fillers, int readers) {
    int warp = warp_uniform(get_local_id(0) / 32);
    UNROLL for (int first = 0; first < 2 * pipeline.stages; first += CONSUMER_THREADS / 32)
        if (first + warp < 2 * pipeline.stages && get_local_id(0) % 32 == 0)
            init_mbarrier(pipeline.full + first + warp, first + warp < pipeline.stages ? fillers : readers);
}

INLINE void advance_stage(Pipeline *pipeline) {
    if (++pipeline->stage < pipeline->stages) return;
    pipeline->stage = 0;
    pipeline->phase ^= 1;
}

INLINE void wait_for_phase(__local ulong *mbarrier, uint phase) {
    uint over;
    do
        asm volatile("{ .reg .pred over; mbarrier.try_wait.parity.shared::cta.b64 over, [%1], %2; selp.u32 %0, 1, 0, over; }"
                     : "=r"(over) : "r"(shared_address(mbarrier)), "r"(phase) : "memory");
    while (!over);
}

INLINE void wait_full(Pipeline *pipeline) { wait_for_phase(pipeline->full + pipeline->stage, pipeline->phase); }
INLINE void wait_empty(Pipeline *pipeline) { wait_for_phase(pipeline->empty + pipeline->stage, pipeline->phase ^ 1); }

// One arrival for the whole warp.
INLINE void arrive(__local ulong *mbarrier) {
    if (get_local_id(0) % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(mbarrier)) : "memory");
}

// The stage will not be full before this thread's `copy_async`s have landed.
INLINE void expect_copies(Pipeline pipeline, int stage) {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(pipeline.full + stage)) : "memory");
}

// This thread arrives once its `copy_async`s have landed.
INLINE void arrive_after_copies(__local ulong *mbarrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(mbarrier)) : "memory");
}

// For the consumers, who make the arrival that the loaders leave out, once all their copies are expected.
INLINE void arrive_for_head(Pipeline pipeline, uint stages) {
    consumers_barrier();
    if (get_local_id(0) / 32 < stages) arrive(pipeline.full + get_local_id(0) / 32);
}

// Says that a stage of the head has its late boxes. It is used once, so later tasks find it complete.
INLINE __local ulong *late_mbarrier(Pipeline pipeline, int stage) { return pipeline.empty + pipeline.stages + stage; }

// This warp is done with the stage that lies `back` before the current one.
INLINE void release_stage(Pipeline *pipeline, int back) {
    arrive(pipeline->empty + pipeline->stage - back + (pipeline->stage < back ? pipeline->stages : 0));
}

// Inputs that are hardly read again should not push the partial sums out of the L2. Others get no policy at all:
// even `evict_normal` slows a kernel that is bound by the L2 by up to 40%.
#define TMA_LOAD "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define TMA_OPERANDS " [%0], [%1, {%3, %4, %5, %6, %7}], [%2]"
#if STREAMS_INPUTS
#define LOAD_BOX \
    "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; " TMA_LOAD ".L2::cache_hint" TMA_OPERANDS ", policy; }"
#else
#define LOAD_BOX TMA_LOAD TMA_OPERANDS ";"
#endif

// Once the current stage is empty, starts the TMA copy of a box into it. Box 0 announces the bytes of them all.
INLINE void load_box(Pipeline *pipeline, int box, __local uchar *to, const __global uchar *map, const int at[5]) {
    uint full = shared_address(pipeline->full + pipeline->stage);
    wait_empty(pipeline);
    if (box == 0) asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full), "n"(LOADED_BYTES) : "memory");
    asm volatile(LOAD_BOX ::"r"(shared_address(to)), "l"((ulong)map), "r"(full), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
                 : "memory");
}
