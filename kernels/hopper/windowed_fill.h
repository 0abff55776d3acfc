// The producers of windowed.cl. They copy the window of x themselves, and dy too unless the TMA can read it.

typedef struct {
    const __global ushort *x, *dy;
    const __global uchar *maps;  // of dy: for wide blocks, and for narrow ones
} Inputs;

// A step's first output pixel.
typedef struct {
    int sample, depth, line, column;
} Corner;

INLINE Corner corner_of(uint step) {
    const uint across = CEIL_DIV(OUT_WIDTH, STEP_WIDTH), down = CEIL_DIV(OUT_HEIGHT, STEP_HEIGHT);
    uint image = step / across / down;
    return (Corner){image / OUT_DEPTH, image % OUT_DEPTH, step / across % down * STEP_HEIGHT, step % across * STEP_WIDTH};
}

INLINE int first_output(Task task) { return task.group * OUT_CHANNELS + task.column * MMA_COLUMNS; }

INLINE void write_map(int which, __global uchar *maps, __local uchar *room, const __global ushort *dy, BatchShape batch) {
    const TensorMapShape wide = WIDE_MAP, narrow = NARROW_MAP;
    if (DY_BY_TMA && which == 0) write_tensor_map(maps, room, dy, wide, batch.samples, 128);
    if (DY_BY_TMA && which == 1 && SLICES > WIDE_SLICES)
        write_tensor_map(maps + TENSOR_MAP_BYTES, room + TENSOR_MAP_BYTES, dy, narrow, batch.samples, 32);
}

// For the consumers, with a barrier after it. Padding that every step has in the same place is never copied.
INLINE void clear_windows(__local uchar *shared) {
    UNROLL for (int stage = 0; stage < STAGES; stage++)
        for (int i = LOADED_BYTES / 16 + get_local_id(0); i < STAGE_BYTES / 16; i += CONSUMER_THREADS)
            ((__local uint4 *)(shared + stage * STAGE_BYTES))[i] = 0;
}

INLINE void load_dy(Pipeline *pipeline, __local uchar *stage, const __global uchar *maps, Task task, Corner at, uint thread) {
    int block = thread / 32 + thread % 32 * LOADER_WARPS, slice = block < WIDE_SLICES / 4 ? 4 * block : block + WIDE_SLICES / 4 * 3;
    // In the order of the axes in windowed.py.
    int pixel = (STEP_HEIGHT > 1 ? at.line * OUT_WIDTH : at.column) + 16 * slice;
    const int start[5] = {pixel, first_output(task), at.sample, at.depth, STEP_HEIGHT > 1 ? 0 : at.line};
    maps += slice < WIDE_SLICES ? 0 : TENSOR_MAP_BYTES;
    if (slice < SLICES) load_box(pipeline, block, stage + slice * SLICE_BYTES, maps, start);
}

// As the TMA would: a swizzled row for each channel, with zeros after the last pixel.
INLINE void copy_block(__local uchar *block, const __global ushort *dy, const int row_bytes, int pixels, int channels, uint thread) {
    const int row_threads = row_bytes / 2 / DY_VECTOR, rows_at_once = PRODUCER_THREADS / row_threads;
    int pixel = thread % row_threads * DY_VECTOR, row = thread / row_threads;
    dy += row * DY_CHANNEL_STRIDE + pixel;
    UNROLL for (int i = 0; i < MMA_COLUMNS; i += rows_at_once) {
        // The swizzle repeats after eight rows.
        __local uchar *to = block + swizzled((row + i % 8) * row_bytes + 2 * pixel, row_bytes) + i / 8 * 8 * row_bytes;
        if (i + rows_at_once <= channels || i + row < channels)
            copy_async(to, dy + i * DY_CHANNEL_STRIDE, 2 * DY_VECTOR, 2 * clamp(pixels - pixel, 0, DY_VECTOR));
    }
}

INLINE void copy_dy(__local uchar *stage, const __global ushort *dy, Task task, Corner at, uint thread) {
    dy += at.sample * DY_SAMPLE_STRIDE + first_output(task) * DY_CHANNEL_STRIDE;
    dy += at.depth * DY_DEPTH_STRIDE + at.line * DY_LINE_STRIDE + at.column;
    int pixels = min(STEP_HEIGHT, OUT_HEIGHT - at.line) * min(STEP_WIDTH, OUT_WIDTH - at.column);
    int channels = OUT_CHANNELS % MMA_COLUMNS ? min(MMA_COLUMNS, OUT_CHANNELS - task.column * MMA_COLUMNS) : MMA_COLUMNS;
    UNROLL for (int slice = 0; slice < SLICES; slice += ROW_BYTES(slice) / 32)
        copy_block(stage + slice * SLICE_BYTES, dy + 16 * slice, ROW_BYTES(slice), pixels - 16 * slice, channels, thread);
}

// A thread copies the same vector of many planes, so that it works out the borders only once. A team covers a plane.
#define PLANE_VECTORS (COPIED_LINES * COPIED_VECTORS)
#define TEAMS (PLANE_VECTORS < PRODUCER_THREADS ? PRODUCER_THREADS / PLANE_VECTORS : 1)

INLINE void copy_vectors(__local ushort *window, const __global ushort *x, Task task, Corner at, uint team, uint vector) {
    int line = FIRST_COPIED_LINE + vector / COPIED_VECTORS, column = (FIRST_COPIED_VECTOR + vector % COPIED_VECTORS) * X_VECTOR;
    window += team * PLANE_PITCH + line * LINE_PITCH + column;
    line += at.line * STRIDE_HEIGHT + OFFSET_HEIGHT;
    column += at.column * STRIDE_WIDTH + OFFSET_WIDTH - WINDOW_LEAD;
    int bytes = line >= 0 && line < IN_HEIGHT && column >= 0 ? 2 * clamp(IN_WIDTH - column, 0, X_VECTOR) : 0;

    uint first = first_plane(task.row) + team;
    uint last = (min((task.row + 1) * TILE_TAPS, IN_CHANNELS * KERNEL_DEPTH * PLANE_TAPS) - 1) / PLANE_TAPS;
    x += first / KERNEL_DEPTH * X_CHANNEL_STRIDE + line * X_LINE_STRIDE + column;
    UNROLL for (int i = 0; i < WINDOW_PLANES; i += TEAMS) {
        uint plane = first % KERNEL_DEPTH + i;
        int depth = at.depth * STRIDE_DEPTH + OFFSET_DEPTH + plane % KERNEL_DEPTH * DILATION_DEPTH;
        if (first + i <= last)
            copy_async(window + i * PLANE_PITCH, x + plane / KERNEL_DEPTH * X_CHANNEL_STRIDE + depth * X_DEPTH_STRIDE, 2 * X_VECTOR,
                       depth >= 0 && depth < IN_DEPTH ? bytes : 0);
    }
}

INLINE void fill_stage(Pipeline *pipeline, __local uchar *stage, Inputs inputs, Task task, uint step, uint thread) {
    Corner at = corner_of(step);
    if (DY_BY_TMA) load_dy(pipeline, stage, inputs.maps, task, at, thread);
    else copy_dy(stage, inputs.dy, task, at, thread);

    const __global ushort *x = inputs.x + at.sample * X_SAMPLE_STRIDE + task.group * IN_CHANNELS * X_CHANNEL_STRIDE;
    uint team = TEAMS > 1 ? thread / PLANE_VECTORS : 0;
    UNROLL for (int first = 0; first < PLANE_VECTORS; first += PRODUCER_THREADS) {
        uint vector = first + thread - team * PLANE_VECTORS;
        if (vector < PLANE_VECTORS && team < TEAMS) copy_vectors((__local ushort *)(stage + LOADED_BYTES), x, task, at, team, vector);
    }
}
