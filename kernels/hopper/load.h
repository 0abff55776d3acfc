// The loaders: each thread issues the TMA copy of one box of every stage.

// Where a box starts in the first step, and how far it moves for each output pixel.
typedef struct {
    int channel;
    int3 origin, stride;  // width, height, depth
} BoxPath;

INLINE BoxPath box_path(Task task, int piece, int box) {
    if (box < OUT_BLOCKS)
        return (BoxPath){(piece * GROUPS + task.group) * DY_GROUP_PITCH + (task.row * OUT_BLOCKS + box) * 64, (int3)0, (int3)1};
    Chunk chunk = chunk_at(task.column * PANELS + (box - OUT_BLOCKS) / PANEL_BOXES, (box - OUT_BLOCKS) % PANEL_BOXES);
    return (BoxPath){
        (piece * GROUPS + task.group) * X_GROUP_PITCH + chunk.channel,
        (int3)(OFFSET_WIDTH, OFFSET_HEIGHT, OFFSET_DEPTH) +
            (int3)(DILATION_WIDTH, DILATION_HEIGHT, DILATION_DEPTH) * (int3)(chunk.width, chunk.height, chunk.depth),
        (int3)(STRIDE_WIDTH, STRIDE_HEIGHT, STRIDE_DEPTH),
    };
}

// The pixels of a packed tensor, from its start to the end of a line.
INLINE uint pixels_through(int sample, int plane, int line, int depth, int height, int width) {
    return ((sample * depth + clamp(plane, 0, depth - 1)) * height + clamp(line, 0, height - 1) + 1) * width;
}

// The rounds of packing that a step's boxes need, at any tap.
INLINE uint rounds_for_step(int sample, int3 pixel, BatchShape batch) {
    int last = (min(sample + STEP_SAMPLES, (int)batch.samples) - 1) / (PACKS_QUADS ? 4 : 1), line = pixel.y + STEP_HEIGHT - 1;
    int x_plane = OFFSET_DEPTH + pixel.z * STRIDE_DEPTH + (KERNEL_DEPTH - 1) * DILATION_DEPTH;
    int x_line = OFFSET_HEIGHT + line * STRIDE_HEIGHT + (KERNEL_HEIGHT - 1) * DILATION_HEIGHT;
    return max(rounds_for((PackShape)X_PACKING, pixels_through(last, x_plane, x_line, IN_DEPTH, IN_HEIGHT, IN_WIDTH)),
               rounds_for((PackShape)DY_PACKING, pixels_through(last, pixel.z, line, OUT_DEPTH, OUT_HEIGHT, OUT_WIDTH)));
}

// Map 0 is that of dy, and map 1 that of x.
INLINE void write_map(int which, __global uchar *maps, __local uchar *room, const __global void *x, const __global void *dy,
                      BatchShape batch) {
    const TensorMapShape x_shape = X_MAP, dy_shape = DY_MAP;
    int samples = PACKS_QUADS ? CEIL_DIV(batch.samples, 4) : batch.samples;
    const int swizzle_bytes = CONVERTS ? 0 : SWIZZLE_BYTES;
    if (which == 0) write_tensor_map(maps, room, dy, dy_shape, samples, swizzle_bytes);
    if (which == 1) write_tensor_map(maps + TENSOR_MAP_BYTES, room + TENSOR_MAP_BYTES, x, x_shape, samples, swizzle_bytes);
}

// Threads without a box stay only to watch the packing.
INLINE void load_tasks(int index, Pipeline pipeline, __local uchar *shared, const __global uchar *maps, BatchShape batch,
                       __global Counters *counters) {
    int piece = index / PLANE_BOXES, box = index % PLANE_BOXES;
    bool has_box = index < BOXES && piece < (box < OUT_BLOCKS ? DY_PIECES : X_PIECES);
    if (!has_box && !PACKS) return;
    const __global uchar *map = maps + (box < OUT_BLOCKS ? 0 : TENSOR_MAP_BYTES);
    int offset = piece * PLANE_BYTES + min(box, OUT_BLOCKS) * DY_BOX_BYTES + max(box - OUT_BLOCKS, 0) * (PANEL_BYTES / PANEL_BOXES);
    __local uchar *slot = CONVERTS ? shared + RAW_OFFSET + offset * (4 / OPERAND_BYTES) : shared + offset;
    uint packed_rounds = 0;

    FOR_EACH_TASK(next) {
        Task task = task_at(next, batch);
        BoxPath path = box_path(task, piece, box);
        for (uint step = task.split + task.first * batch.splits; step < task.end * batch.splits; step += batch.splits) {
            const uint across = CEIL_DIV(OUT_WIDTH, STEP_WIDTH), down = CEIL_DIV(OUT_HEIGHT, STEP_HEIGHT);
            int3 pixel = (int3)(step % across * STEP_WIDTH, step / across % down * STEP_HEIGHT, step / across / down % OUT_DEPTH);
            int sample = step / across / down / OUT_DEPTH * STEP_SAMPLES;
            if (PACKS && packed_rounds < batch.rounds)
                wait_for_rounds(counters, batch.rounds, rounds_for_step(sample, pixel, batch), &packed_rounds);
            pixel = path.origin + pixel * path.stride;
            // In the order of the axes in tensor_map.py.
#if OPERAND_LAYOUT == K_MAJOR
            const int at[5] = {pixel.x, path.channel, sample, 0, 0};
#elif PACKS_QUADS && CHUNKS > 1 && !SHARED_TAPS
            const int at[5] = {4 * path.channel, 0, sample / 4, 0, 0};
#elif PACKS_QUADS
            const int at[5] = {4 * path.channel, sample / 4, pixel.x, pixel.y, pixel.z};
#else
            const int at[5] = {path.channel, sample, pixel.x, pixel.y, pixel.z};
#endif
            bool is_in_head = next == get_group_id(0) && step < HEAD_STAGES * batch.splits;
            if (has_box && !is_in_head) load_box(&pipeline, index, slot + pipeline.stage * (CONVERTS ? RAW_STAGE_BYTES : STAGE_BYTES), map, at);
            advance_stage(&pipeline);
        }
    }
}
