// The consumers' main loop: each warpgroup accumulates 64 rows of a tile over a task's steps.
// The kernel supplies `bias_share` and `multiply_step`, which may leave STEPS_IN_FLIGHT stages unreleased.

#define ACCUMULATORS (32 * CHUNKS)

// Tensor cores truncate each product to the precision of the accumulator, which must therefore stay small. Promotion
// moves all but its last bits into a bfloat16 total, which takes half the registers of a second float32 accumulator.
INLINE void promote_pair(float *pair, float *promoted) {
    float2 before = unpack_bfloat16(as_uint(*promoted));
    *promoted = as_float(pack_finite_bfloat16(before.x + pair[0], before.y + pair[1]));
    float2 after = unpack_bfloat16(as_uint(*promoted));
    pair[0] += before.x - after.x;
    pair[1] += before.y - after.y;
}

INLINE void restore_pair(float *pair, float *promoted) {
    pin(promoted, 1);  // or the compiler unpacks them all at once, for both uses, and spills
    float2 total = unpack_bfloat16(as_uint(*promoted));
    pair[0] += total.x;
    pair[1] += total.y;
}

#define FOR_ALL_PAIRS(action)                                                                      \
    do {                                                                                           \
        UNROLL for (int i = 0; i < MMA_COLUMNS / 4; i++) action(accumulators + 2 * i, promoted + i); \
        UNROLL for (int i = 0; i < 2 * SUMS_BIAS; i++) action(bias + 2 * i, promoted_bias + i);    \
    } while (0)

INLINE void multiply_tasks(Pipeline pipeline, __local uchar *shared, BatchShape batch, __global Counters *counters,
                           __global float4 *handed, __global float *partials, __global float *bias_partials, Epilogue *epilogue) {
    int warpgroup = warp_uniform(get_local_id(0) / 128), out_block = warpgroup % OUT_BLOCKS, panel = warpgroup / OUT_BLOCKS;
    __local float *slab = (__local float *)(shared + SLABS_OFFSET) + get_local_id(0) / 32 * SLAB_FLOATS;
    const int used = MMA_COLUMNS / 2, bias_used = 4 * SUMS_BIAS;

    FOR_EACH_TASK(next) {
        Task task = task_at(next, batch);
        float accumulators[ACCUMULATORS], promoted[ACCUMULATORS / 2], bias[4], promoted_bias[2];
        UNROLL for (int i = 0; i < ACCUMULATORS; i++) accumulators[i] = promoted[i / 2] = 0;
        UNROLL for (int i = 0; i < 4; i++) bias[i] = promoted_bias[i / 2] = 0;

        bool promotes = task.end - task.first > PROMOTION_STEPS;
        for (uint step = task.first, due = promotes ? step + first_promotion(warpgroup) : task.end;; due += PROMOTION_STEPS) {
            uint first = step, end = min(due, task.end);
            pin(accumulators, used);
            pin(bias, bias_used);
            do {
                multiply_step(accumulators, bias, &pipeline, shared, task, step, step == first, warpgroup);
                advance_stage(&pipeline);
            } while (++step < end);
            wgmma_wait(0);
            pin(accumulators, used);
            pin(bias, bias_used);
            if (STEPS_IN_FLIGHT) release_stage(&pipeline, 1);
            if (step == task.end) break;
            FOR_ALL_PAIRS(promote_pair);
        }

        if (promotes) FOR_ALL_PAIRS(restore_pair);
        if (task.hands_over) {
            hand_over(accumulators, bias, handed, counters, batch);
            continue;
        }
        if (task.first) take_over(accumulators, bias, handed, counters, batch);
        if (SUMS_BIAS) store_bias((float2)(bias[0], bias[2]), task, bias_share(task, warpgroup), bias_partials);
        store_tile(accumulators, task, task.row * OUT_BLOCKS + out_block, task.column * PANELS + panel, slab, partials, epilogue);
        if (is_early_task(next, batch)) stored_barrier();
    }
}
