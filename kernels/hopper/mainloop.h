// The consumers' main loop: each warpgroup accumulates 64 output channels by one panel over a task's steps.

#define ACCUMULATORS (32 * CHUNKS)
#define SLICE_TERMS (32 / OPERAND_BYTES)  // the K of one wgmma
#define SLICES (STEP_TERMS / SLICE_TERMS)
// Converters have few stages, so each is released at once. Otherwise the next step is issued first.
#define STEPS_IN_FLIGHT (!CONVERTS)
#define ONES (IS(OPERAND_TYPE, float32) ? 0x3F800000u : IS(OPERAND_TYPE, float16) ? 0x3C003C00u : 0x3F803F80u)

// The operand for one slice of a step's terms, whose two halves start at `first` and `second` times TERM_BYTES.
INLINE Descriptor slice_at(const __local uchar *box, int first, int second) {
    const int next_chunk = SHARED_TAPS ? DILATION_WIDTH * STEP_SAMPLES * TERM_BYTES : DY_BOX_BYTES;
    int between = (second - first) * TERM_BYTES;
    if (OPERAND_LAYOUT == K_MAJOR) return moved(descriptor(box, 0, 8 * SWIZZLE_BYTES), first * OPERAND_BYTES);
    return moved(OPERAND_LAYOUT == K_QUADS ? descriptor(box, between, 128) : descriptor(box, next_chunk, between), first * TERM_BYTES);
}

INLINE Descriptor dy_slice(const __local uchar *dy, int piece, int slice) {
    return moved(slice_at(dy, slice * SLICE_TERMS, slice * SLICE_TERMS + SLICE_TERMS / 2), piece * PLANE_BYTES);
}

INLINE Descriptor x_slice(const __local uchar *x, int piece, int slice) {
    return moved(slice_at(x, x_position(slice * SLICE_TERMS), x_position(slice * SLICE_TERMS + SLICE_TERMS / 2)), piece * PLANE_BYTES);
}

// The product of pieces i and j is 2^-8(i + j) of the whole, and those smaller than the last piece are left out.
// The small ones go first, while a promotion has left the accumulators small too.
INLINE void multiply_stage(float *accumulators, const __local uchar *dy, const __local uchar *x, const bool is_last) {
    wgmma_fence();
    UNROLL for (int order = PLANES - 1; order >= 0; order--)
        UNROLL for (int slice = 0; slice < SLICES; slice++)
            UNROLL for (int i = 0; i < DY_PIECES; i++) {
                if (i > order || order - i >= X_PIECES) continue;
                if (is_last) wgmma_last_panel(accumulators, dy_slice(dy, i, slice), x_slice(x, order - i, slice));
                else wgmma_panel(accumulators, dy_slice(dy, i, slice), x_slice(x, order - i, slice));
            }
    wgmma_commit();
}

// For the consumers, with a barrier after it.
INLINE void write_ones(__local uchar *shared) {
    for (int i = get_local_id(0); SUMS_BIAS && i < (SLABS_OFFSET - ONES_OFFSET) / 4; i += CONSUMER_THREADS)
        ((__local uint *)(shared + ONES_OFFSET))[i] = ONES;
    fence_for_wgmma();
}

// The bias gradient is the product of dy with ones.
INLINE void sum_stage(float *accumulators, const __local uchar *dy, const __local uchar *ones) {
    wgmma_fence();
    UNROLL for (int piece = DY_PIECES - 1; piece >= 0; piece--)
        UNROLL for (int slice = 0; slice < SLICES; slice++)
            wgmma_8(accumulators, dy_slice(dy, piece, slice), descriptor(ones, 0, 1024));
    wgmma_commit();
}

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
    const __local uchar *dy = shared + out_block * DY_BOX_BYTES, *x = shared + X_OFFSET + panel * PANEL_BYTES;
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
                wait_full(&pipeline);
                if (step < HEAD_STAGES) fence_for_wgmma();
                int stage = pipeline.stage * STAGE_BYTES;
                // The columns of tiles take turns, so that none falls behind.
                if (SUMS_BIAS && panel == 0 && step % TILE_COLUMNS == task.column) sum_stage(bias, dy + stage, shared + ONES_OFFSET);
                if (LAST_COLUMNS < MMA_COLUMNS && panel == PANELS - 1) multiply_stage(accumulators, dy + stage, x + stage, true);
                else multiply_stage(accumulators, dy + stage, x + stage, false);
                wgmma_wait(STEPS_IN_FLIGHT);
                if (!STEPS_IN_FLIGHT || step != first) release_stage(&pipeline, STEPS_IN_FLIGHT);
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
        if (SUMS_BIAS && panel == 0) store_bias((float2)(bias[0], bias[2]), task, task.row * OUT_BLOCKS + out_block, bias_partials);
        store_tile(accumulators, task, task.row * OUT_BLOCKS + out_block, task.column * PANELS + panel, slab, partials, epilogue);
        if (is_early_task(next, batch)) stored_barrier();
    }
}
