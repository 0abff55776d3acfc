// The TMA's first bytes come only after its tensor maps are written and fetched, which is long for a small layer.
// So the consumers of a plain matrix product copy the head themselves: the first HEAD_STAGES steps of the first task.
//
// With LATE_BOXES, the boxes that the first warpgroup does not read are left to the others, and come after its own.
// It can then multiply while they load.

INLINE bool is_late(const int box) { return LATE_BOXES && (box < OUT_BLOCKS ? box > 0 : box >= OUT_BLOCKS + PANEL_BOXES); }

// As the TMA would: a swizzled row of 64 channels for each sample, with zeros outside the tensor.
INLINE void copy_head_box(__local uchar *to, const __global uchar *tensor, const TensorMapShape shape, int first_channel,
                          uint first_sample, uint samples, const int first_thread) {
    const int rows_at_once = (CONSUMER_THREADS - first_thread) / 8;
    uint vector = get_local_id(0) % 8, row = (get_local_id(0) - first_thread) / 8;
    int channel = first_channel + 8 * vector, bytes = OPERAND_BYTES * clamp(shape.sizes[0] - channel, 0, 8);
    tensor += (first_sample + row) * shape.strides[0] + OPERAND_BYTES * (long)channel;
    to += swizzled(row * TERM_BYTES + 16 * vector, SWIZZLE_BYTES);
    UNROLL for (int i = 0; i < STEP_TERMS; i += rows_at_once)
        if (i + rows_at_once <= STEP_TERMS || i + row < STEP_TERMS)
            copy_async(to + i * TERM_BYTES, tensor + i * shape.strides[0], 16, first_sample + row + i < samples ? bytes : 0);
}

// Copies the late boxes, or else the others. Returns the number of stages that it has begun to fill.
INLINE uint copy_head(Pipeline pipeline, __local uchar *shared, const __global uchar *x, const __global uchar *dy, BatchShape batch,
                      const bool late) {
    const TensorMapShape x_shape = X_MAP, dy_shape = DY_MAP;
    Task task = task_at(get_group_id(0), batch);
    uint stages = task.split < batch.splits ? min(task.end, (uint)HEAD_STAGES) : 0;
    NO_UNROLL for (uint stage = 0; stage < stages; stage++) {
        uint sample = (task.split + stage * batch.splits) * STEP_SAMPLES;
        UNROLL for (int box = 0; box < PLANE_BOXES; box++) {
            if (is_late(box) != late) continue;
            __local uchar *to = shared + stage * STAGE_BYTES + box * DY_BOX_BYTES;
            int channel = box_path(task, 0, box).channel;
            if (box < OUT_BLOCKS) copy_head_box(to, dy, dy_shape, channel, sample, batch.samples, 128 * late);
            else copy_head_box(to, x, x_shape, channel, sample, batch.samples, 128 * late);
        }
        if (late) arrive_after_copies(late_mbarrier(pipeline, stage));
        else expect_copies(pipeline, stage);
    }
    return stages;
}
