// One step of the main loop, with both operands read from shared memory.

#define SLICE_TERMS (32 / OPERAND_BYTES)  // the K of one wgmma
#define SLICES (STEP_TERMS / SLICE_TERMS)
// Converters have few stages, so each is released at once. Otherwise the next step is issued first.
#define STEPS_IN_FLIGHT (!CONVERTS)

// The operand for one slice of a step's terms, whose two halves start at `first` and `second` times TERM_BYTES.
INLINE Descriptor slice_at(const __local uchar *box, int first, int second) {
    const int next_chunk = SHARED_TAPS ? DILATION_WIDTH * STEP_SAMPLES * TERM_BYTES : DY_BOX_BYTES;
    int between = (second - first) * TERM_BYTES;
    if (OPERAND_LAYOUT == K_MAJOR) return moved(descriptor(box, 0, 8 * SWIZZLE_BYTES, SWIZZLE_BYTES), first * OPERAND_BYTES);
    return moved(OPERAND_LAYOUT == K_QUADS ? descriptor(box, between, 128, 0) : descriptor(box, next_chunk, between, 128), first * TERM_BYTES);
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

INLINE BiasShare bias_share(Task task, int warpgroup) {
    return (BiasShare){warpgroup / OUT_BLOCKS == 0, task.column, (task.row * OUT_BLOCKS + warpgroup % OUT_BLOCKS) * 64, OUT_CHANNELS};
}

INLINE void sum_stage(float *accumulators, const __local uchar *dy, const __local uchar *ones) {
    wgmma_fence();
    UNROLL for (int piece = DY_PIECES - 1; piece >= 0; piece--)
        UNROLL for (int slice = 0; slice < SLICES; slice++)
            wgmma_8(accumulators, dy_slice(dy, piece, slice), descriptor(ones, 0, 1024, SWIZZLE_BYTES));
    wgmma_commit();
}

INLINE void multiply_step(float *accumulators, float *bias, Pipeline *pipeline, __local uchar *shared, Task task, uint step,
                          bool is_first, int warpgroup) {
    int out_block = warpgroup % OUT_BLOCKS, panel = warpgroup / OUT_BLOCKS;
    const __local uchar *dy = shared + out_block * DY_BOX_BYTES, *x = shared + X_OFFSET + panel * PANEL_BYTES;
    // The first warpgroup takes the very last stages alone, so that it stores while the others multiply.
    bool staggers = STAGGERS && task.is_last;
    if (staggers && warpgroup > 0 && step + min(task.end - task.first, STAGES - 1u) == task.end) wait_for_lead();
    wait_full(pipeline);
    if (LATE_BOXES && warpgroup > 0 && step < HEAD_STAGES) wait_for_phase(late_mbarrier(*pipeline, step), 0);
    if (step < HEAD_STAGES) fence_for_wgmma();
    int stage = pipeline->stage * STAGE_BYTES;
    if (is_turn(bias_share(task, warpgroup), step)) sum_stage(bias, dy + stage, shared + ONES_OFFSET);
    if (LAST_COLUMNS < MMA_COLUMNS && panel == PANELS - 1) multiply_stage(accumulators, dy + stage, x + stage, true);
    else multiply_stage(accumulators, dy + stage, x + stage, false);
    wgmma_wait(STEPS_IN_FLIGHT);
    if (!STEPS_IN_FLIGHT || !is_first) release_stage(pipeline, STEPS_IN_FLIGHT);
    if (staggers && warpgroup == 0 && step + 1 == task.end) end_lead();
}
