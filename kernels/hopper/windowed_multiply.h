// One step of windowed.cl's main loop. An element of x lies at its tap's offset plus its pixel's, in the window.

#define STEPS_IN_FLIGHT 1

INLINE int tap_offset(Task task, uint row) {
    uint tap = task.row * TILE_TAPS + row, plane = tap / PLANE_TAPS - first_plane(task.row);
    uint line = tap % PLANE_TAPS / KERNEL_WIDTH * DILATION_HEIGHT, column = tap % KERNEL_WIDTH * DILATION_WIDTH;
    return plane * PLANE_PITCH + line * LINE_PITCH + column + WINDOW_LEAD;
}

// Of the pixel `own` after `first`, less `own` strides. That is a constant unless these eight pixels cross the end of
// a line. Past the step's last pixel dy is zero, and any pixel of the step will do.
INLINE int pixel_offset(const int first, uint own) {
    const int line_step = STRIDE_HEIGHT * LINE_PITCH, column = first % STEP_WIDTH;
    int offset = first / STEP_WIDTH * line_step + column * STRIDE_WIDTH;
    if (column + 8 > STEP_WIDTH) offset += (column + own) / STEP_WIDTH * (line_step - STEP_WIDTH * STRIDE_WIDTH);
    bool exists = first + 8 <= STEP_TERMS || (first < STEP_TERMS && first + own < STEP_TERMS);
    return exists ? offset : 0;
}

// From a chunk of 64 outputs on.
INLINE Descriptor dy_slice(const __local uchar *stage, const int slice, int chunk) {
    const int row_bytes = ROW_BYTES(slice), within = slice < WIDE_SLICES ? slice % 4 : 0;
    Descriptor rows = descriptor(stage + 64 * chunk * row_bytes, 0, 8 * row_bytes, row_bytes);
    return moved(rows, (slice - within) * SLICE_BYTES + within * 32);
}

INLINE uint bias_chunk(Task task, int warpgroup) { return (uint)(task.row * OUT_BLOCKS + warpgroup) % CHUNKS; }

INLINE BiasShare bias_share(Task task, int warpgroup) {
    uint turn = (uint)(task.row * OUT_BLOCKS + warpgroup) / CHUNKS;
    int first = task.column * MMA_COLUMNS;
    return (BiasShare){turn < BIAS_TURNS, turn, first + 64 * bias_chunk(task, warpgroup), min(first + MMA_COLUMNS, OUT_CHANNELS)};
}

INLINE void sum_stage(float *accumulators, const __local uchar *stage, int chunk, const __local uchar *ones) {
    wgmma_fence();
    UNROLL for (int slice = 0; slice < SLICES; slice++)
        wgmma_8(accumulators, dy_slice(stage, slice, chunk), descriptor(ones, 0, 1024, 128));
    wgmma_commit();
}

INLINE void multiply_step(float *accumulators, float *bias, Pipeline *pipeline, __local uchar *shared, Task task, uint step,
                          bool is_first, int warpgroup) {
    uint thread = get_local_id(0), row = thread / 32 * 16 + thread % 32 / 4, own = thread % 4 * 2;
    const __local uchar *stage = shared + pipeline->stage * STAGE_BYTES;
    const __local ushort *window = (const __local ushort *)(stage + LOADED_BYTES);
    // Summed here, so that what each load adds is a constant. The compiler would otherwise keep all the sums, and spill.
    int taps[2] = {tap_offset(task, row) + own * STRIDE_WIDTH, tap_offset(task, row + 8) + own * STRIDE_WIDTH};
    wait_full(pipeline);
    if (!DY_BY_TMA) fence_for_wgmma();
    if (is_turn(bias_share(task, warpgroup), step)) sum_stage(bias, stage, bias_chunk(task, warpgroup), shared + ONES_OFFSET);
    // Each slice is gathered while the one before is multiplied.
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        uint gathered[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const __local ushort *first = window + taps[i % 2] + pixel_offset(16 * slice + i / 2 * 8, own);
            gathered[i] = load_pair(first, first + STRIDE_WIDTH);
        }
        wgmma_wait(0);
        if (slice == 0 && !is_first) release_stage(pipeline, 1);
        wgmma_fence();
        wgmma_from_registers(accumulators, gathered, dy_slice(stage, slice, 0));
        wgmma_commit();
    }
}
