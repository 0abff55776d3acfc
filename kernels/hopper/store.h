// Hands on a warpgroup's accumulators: to the epilogue if they are whole gradients, or else to the split-K workspace.
//
// A warp passes 16 outputs by 32 inputs at a time through a slab of shared memory, so that each lane gets four
// neighbours along the weights' inner channel axis: the inputs, or with OUTS_INNERMOST the outputs.
// Along the outer axis, a tile counts OUTER_TAPS taps of each channel.

#define SLAB_FLOATS (16 * 32)
#define INNER_LANES (OUTS_INNERMOST ? 4 : 8)
#define OUTER_STEP (32 / INNER_LANES)

// The swizzle spreads the writes, and the reads along either axis, over the banks.
INLINE __local float *slab_at(__local float *slab, int out, int in) { return slab + out * 32 + (in ^ (out ^ out / 4) % 4 * 8); }

INLINE float4 slab_vector(__local float *slab, int outer, int inner) {
    if (!OUTS_INNERMOST) return *(__local float4 *)slab_at(slab, outer, inner);
    return (float4)(*slab_at(slab, inner, outer), *slab_at(slab, inner + 1, outer), *slab_at(slab, inner + 2, outer), *slab_at(slab, inner + 3, outer));
}

INLINE void fill_slab(__local float *slab, const float *accumulators, uint lane) {
    UNROLL for (int i = 0; i < 16; i += 2)
        *(__local float2 *)slab_at(slab, lane / 4 + i % 4 * 4, i / 4 * 8 + lane % 4 * 2) = (float2)(accumulators[i], accumulators[i + 1]);
}

INLINE long outer_offset(const Reduction it, int first, const int further) {
    if (OUTER_TAPS == 1) return first * it.outer_stride + further * it.outer_stride;
    uint outer = first + further;
    return outer / OUTER_TAPS * it.outer_stride + outer % OUTER_TAPS * it.width_stride;
}

INLINE void store_slab(__local float *slab, Task task, int out_block, int panel, int part, uint thread, __global float *partials,
                       Epilogue *epilogue) {
    const Reduction it = WEIGHT_REDUCTION;
    Chunk chunk = chunk_at(panel, part / 2);
    uint lane = thread % 32, slab_outer = lane / INNER_LANES, slab_inner = lane % INNER_LANES * 4;
    int first_out = out_block * 64 + thread / 32 % 4 * 16, first_in = chunk.channel + part % 2 * 32;
    int outer = (OUTS_INNERMOST ? first_in : first_out) + slab_outer, inner = (OUTS_INNERMOST ? first_out : first_in) + slab_inner;
    bool inside = inner < it.inners && chunk.depth < KERNEL_DEPTH && chunk.width < KERNEL_WIDTH;
    float4 rows[4];
    UNROLL for (int i = 0; i < 4; i++) rows[i] = slab_vector(slab, slab_outer + OUTER_STEP * i, slab_inner);
#define FOR_EACH_ROW(i) UNROLL for (int i = 0; i < 4; i++) if (inside && outer + OUTER_STEP * i < it.outers * OUTER_TAPS)
#if REDUCES
    const long outer_floats = 32 * outer_lines(it) / OUTER_TAPS;
    int tap = (chunk.depth * KERNEL_HEIGHT + chunk.height) * KERNEL_WIDTH + chunk.width;
    long index = ((task.split * (long)GROUPS + task.group) * it.outers * OUTER_TAPS + outer) * outer_floats + line_of(it, inner / 32, tap) * 32 + inner % 32;
    FOR_EACH_ROW(i) *(__global float4 *)(partials + index + OUTER_STEP * i * outer_floats) = rows[i];
#else
    int count = it.inners % 4 ? min(it.inners - inner, 4) : 4;
    long index = task.group * it.group_stride + chunk.depth * it.depth_stride + chunk.height * it.height_stride +
                 chunk.width * it.width_stride + inner;
    State states[4] = {0};  // Left unset in a branch, a value would hold its register from the start of the kernel.
    FOR_EACH_ROW(i) states[i] = fetch(epilogue, index + outer_offset(it, outer, OUTER_STEP * i), count);
    FOR_EACH_ROW(i) deliver(epilogue, index + outer_offset(it, outer, OUTER_STEP * i), count, states[i], rows[i]);
#endif
}

INLINE void store_parts(const float *accumulators, Task task, int out_block, int panel, __local float *slab, __global float *partials,
                        Epilogue *epilogue) {
    uint thread = this_thread();
    UNROLL for (int part = 0; part < CEIL_DIV(MMA_COLUMNS, 32); part++) {
        warp_barrier();
        fill_slab(slab, accumulators + 16 * part, thread % 32);
        warp_barrier();
        store_slab(slab, task, out_block, panel, part, thread, partials, epilogue);
    }
}

INLINE void store_tile(const float *accumulators, Task task, int out_block, int panel, __local float *slab, __global float *partials,
                       Epilogue *epilogue) {
    if (!REDUCES && (RULE != SUM || epilogue->slot0)) {
        store_parts(accumulators, task, out_block, panel, slab, partials, epilogue);
        return;
    }
    // Partial sums and the first term of a sum get code of their own, with no state to hold and no branches.
    Epilogue plain = *epilogue;
    plain.slot0 = 0;
    store_parts(accumulators, task, out_block, panel, slab, partials, &plain);
}
