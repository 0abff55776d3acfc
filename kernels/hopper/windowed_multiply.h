// One step of windowed.cl's main loop. An element of x lies at its tap's offset plus its pixel's, in the window.

#define STEPS_IN_FLIGHT 1

INLINE int tap_offset(Task task, uint row) {
    uint tap = task.row * TILE_TAPS + row, plane = tap / PLANE_TAPS - first_plane(task.row);
    return plane * PLANE_PITCH + tap % PLANE_TAPS / KERNEL_WIDTH * DILATION_HEIGHT * LINE_PITCH + tap % KERNEL_WIDTH * DILATION_WIDTH + WINDOW_LEAD;
}

// Of the pixel `own` after `first`. It is a constant but for `own`, unless these eight pixels cross the end of a line.
// Past the step's last pixel dy is zero, and any pixel of the step will do.
INLINE int pixel_offset(const int first, uint own) {
    const int line_step = STRIDE_HEIGHT * LINE_PITCH, column = first % STEP_WIDTH;
    int offset = first / STEP_WIDTH * line_step + column * STRIDE_WIDTH;
    if (column + 8 > STEP_WIDTH) offset += (column + own) / STEP_WIDTH * (line_step - STEP_WIDTH * STRIDE_WIDTH);
    bool exists = first + 8 <= STEP_TERMS || (first < STEP_TERMS && first + own < STEP_TERMS);
    return (exists ? offset : 0) + own * STRIDE_WIDTH;
}

INLINE Descriptor dy_slice(const __local uchar *stage, const int slice) {
    const int within = slice < WIDE_SLICES ? slice % 4 : 0;
    return moved(descriptor(stage, 0, 8 * ROW_BYTES(slice), ROW_BYTES(slice)), (slice - within) * SLICE_BYTES + within * 32);
}

INLINE void multiply_step(float *accumulators, float *bias, Pipeline *pipeline, __local uchar *shared, Task task, uint step,
                          bool is_first, int warpgroup) {
    uint thread = get_local_id(0), row = thread / 32 * 16 + thread % 32 / 4;
    const __local uchar *stage = shared + pipeline->stage * STAGE_BYTES;
    const __local ushort *window = (const __local ushort *)(stage + LOADED_BYTES);
    const __local ushort *taps[2] = {window + tap_offset(task, row), window + tap_offset(task, row + 8)};
    wait_full(pipeline);
    if (!DY_BY_TMA) fence_for_wgmma();
    // Each slice is gathered while the one before is multiplied.
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        uint gathered[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const __local ushort *first = taps[i % 2] + pixel_offset(16 * slice + i / 2 * 8, thread % 4 * 2);
            gathered[i] = load_pair(first, first + STRIDE_WIDTH);
        }
        if (LATE) { wgmma_wait(0); if (slice == 0 && !is_first) release_stage(pipeline, 1); }
        wgmma_fence();
        wgmma_from_registers(accumulators, gathered, dy_slice(stage, slice));
        wgmma_commit();
        if (!LATE) { wgmma_wait(1); if (slice == 0 && !is_first) release_stage(pipeline, 1); }
    }
}
