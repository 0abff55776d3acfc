// The twin of kernels/hopper/pipeline.h. The first threads note all their copies in advance. When the consumers
// wait for a stage, they make its copies, and convert them if that is needed.

#define MOST_STEPS (MOST_NOTES / BOXES)

typedef struct {
    __global Copy *notes;
    __local uchar *shared;
    __local ulong *maps;  // for each box; zero for one that a tensor of fewer pieces does not have
    int stages, stage, step;
    int head_stages;  // which the consumers have copied already
} Pipeline;

#define release_stage(pipeline, back)
#define expect_copies(pipeline, stage)
#define arrive_after_copies(mbarrier)
#define wait_for_phase(mbarrier, phase)

INLINE void advance_stage(Pipeline *pipeline) { pipeline->stage = ++pipeline->step % pipeline->stages; }

INLINE void load_box(Pipeline *pipeline, int box, __local uchar *to, const __global uchar *map, const int at[5]) {
    pipeline->maps[box] = (ulong)map;
    Copy copy = {{at[0], at[1], at[2], at[3], at[4]}, to - pipeline->shared};
    pipeline->notes[pipeline->step % MOST_STEPS * BOXES + box] = copy;
}

// Inlined, its loops would be given barriers by PoCL that only some threads reach.
static __attribute__((noinline)) void convert_share(const __local uchar *raw, __local uchar *stage, int first) {
    for (int thread = first; thread < CONVERTER_THREADS; thread += CONSUMER_THREADS) convert_stage(raw, stage, thread);
}

INLINE void wait_full(Pipeline *pipeline) {
    int box = get_local_id(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (box < BOXES && pipeline->maps[box] && pipeline->step >= pipeline->head_stages) {
        Copy copy = pipeline->notes[pipeline->step % MOST_STEPS * BOXES + box];
        copy_box(*(__global TensorMap *)pipeline->maps[box], copy, pipeline->shared + copy.offset);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#if CONVERTS
    convert_share(pipeline->shared + RAW_OFFSET + pipeline->step % RAW_STAGES * RAW_STAGE_BYTES,
                  pipeline->shared + pipeline->stage * STAGE_BYTES, get_local_id(0));
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
}
