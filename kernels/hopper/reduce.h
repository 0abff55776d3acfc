// The split-K reduction: it adds up the partial sums in a fixed order, and hands the totals to the epilogue.
//
// A split's partial sums are lines of 32 inner channels, for each outer channel and tap. A pass takes some
// neighbouring lines, and goes through shared memory to put them in the weights' order.

#define MOST_LOADS 32
#define MOST_TOGETHER 4

INLINE uint taps_of(const Reduction it) { return it.depth * it.height * it.width; }
INLINE uint blocks_of(const Reduction it) { return CEIL_DIV(it.inners, 32); }
INLINE uint outer_lines(const Reduction it) { return blocks_of(it) * taps_of(it); }
INLINE uint all_lines(const Reduction it) { return it.groups * it.outers * outer_lines(it); }

// Among the lines of one outer channel. They follow the weights' order as far as lines can.
INLINE uint line_of(const Reduction it, uint block, uint tap) { return it.strip > 1 ? block * taps_of(it) + tap : tap * blocks_of(it) + block; }

// Where shared memory has a pass's element, counting in the weights' order. The lanes that write a line are four
// strips apart, so with an even strip they would share banks but for the swizzle.
INLINE uint position_of(const Reduction it, uint element) {
    const uint period = max(32, 4 * (it.strip & -it.strip));
    return it.strip % 2 ? element : element ^ element / period % 8 * 4;
}

INLINE void keep_sum(const Reduction it, __local float *sums, uint slot, float4 sum, bool adds) {
    if (it.strip == 1) {
        ((__local float4 *)sums)[slot] = adds ? ((__local float4 *)sums)[slot] + sum : sum;
        return;
    }
    LaneArray lanes = {sum};
    uint line = slot / 8, first = (line / it.strip * 32 + slot % 8 * 4) * it.strip + line % it.strip;
    UNROLL for (int i = 0; i < 4; i++) {
        __local float *at = sums + position_of(it, first + i * it.strip);
        *at = adds ? *at + lanes.each[i] : lanes.each[i];
    }
}

// Leaves each member's sum of its splits in `sums`, one member after another.
INLINE void add_splits(const Reduction it, const __global float4 *partials, uint splits, uint first_line, uint end, uint thread,
                       __local float *sums) {
    const int vectors = 8 * it.lines, slots = vectors * it.members;
    const long split_vectors = 8L * all_lines(it);
    uint existing = 8 * min(end - first_line, (uint)it.lines);
    NO_UNROLL for (int trip = 0; trip < it.trips; trip++) {
        uint first_split = trip * it.members * it.member_splits;
        const __global float4 *first = partials + first_split * split_vectors + 8L * first_line;
        float4 terms[MOST_LOADS], sum;
        UNROLL for (int i = 0; i < MOST_LOADS; i++) {
            uint slot = i / it.member_splits * it.threads + thread, member = it.members > 1 ? slot / vectors : 0;
            uint vector = slot - member * vectors, split = member * it.member_splits + i % it.member_splits;
            bool exists = i / it.member_splits * it.threads < slots && member < it.members && vector < existing;
            terms[i] = exists && first_split + split < splits ? first[split * split_vectors + vector] : 0;
        }
        UNROLL for (int i = 0; i < MOST_LOADS; i++) {
            uint slot = i / it.member_splits * it.threads + thread;
            sum = i % it.member_splits ? sum + terms[i] : terms[i];
            if (i % it.member_splits == it.member_splits - 1 && i / it.member_splits * it.threads < slots && slot < slots)
                keep_sum(it, sums, slot, sum, trip);
        }
    }
}

// Negative for padding.
INLINE long weight_index(const Reduction it, uint first_line, uint end, uint element) {
    uint line = first_line + element / (32 * it.strip) * it.strip + element % it.strip;
    if (element >= 32 * it.lines || first_line + element / 32 >= end) return -1;
    if (it.in_order) return 32L * first_line + element;
    uint row = line / outer_lines(it), within = line % outer_lines(it);
    uint tap = it.strip > 1 ? within % taps_of(it) : within / blocks_of(it);
    uint inner = (it.strip > 1 ? within / taps_of(it) : within % blocks_of(it)) * 32 + element / it.strip % 32;
    if (inner >= it.inners) return -1;
    return row / it.outers * it.group_stride + row % it.outers * it.outer_stride + inner * it.inner_stride +
           tap / it.width / it.height * it.depth_stride + tap / it.width % it.height * it.height_stride + tap % it.width * it.width_stride;
}

INLINE float4 run_total(const Reduction it, const __local float *sums, uint element) {
    float4 total = 0;
    for (int member = 0; member < it.members; member++) {
        const __local float *at = sums + position_of(it, member * 32 * it.lines + element);
        total += it.run == 4 ? *(const __local float4 *)at : (float4)(*at, 0, 0, 0);
    }
    return total;
}

INLINE void emit_totals(const Reduction it, const __local float *sums, uint first_line, uint end, uint thread, Epilogue *epilogue) {
    const int elements = 32 * it.lines, apart = it.threads * it.run;
    NO_UNROLL for (uint first = thread * it.run; first < elements; first += it.together * apart) {
        long indices[MOST_TOGETHER];
        State states[MOST_TOGETHER] = {0};
        UNROLL for (int i = 0; i < MOST_TOGETHER; i++) {
            indices[i] = i < it.together && i * apart < elements ? weight_index(it, first_line, end, first + i * apart) : -1;
            if (indices[i] >= 0) states[i] = fetch(epilogue, indices[i], it.run);
        }
        UNROLL for (int i = 0; i < MOST_TOGETHER; i++)
            if (indices[i] >= 0) deliver(epilogue, indices[i], it.run, states[i], run_total(it, sums, first + i * apart));
    }
}

// Otherwise the L2 would write these lines to memory, though nothing reads them again. Streamed inputs do not push
// them out, so then this would only take time.
INLINE void discard_partials(const Reduction it, const __global float *partials, uint splits, uint first_line, uint end, uint thread) {
    for (uint i = thread; !STREAMS_INPUTS && i < splits * it.lines; i += it.threads)
        if (first_line + i % it.lines < end) discard_line(partials + 32 * ((long)(i / it.lines) * all_lines(it) + first_line + i % it.lines));
}

INLINE void reduce_pass(const Reduction it, const __global float *partials, uint splits, uint first_line, uint end, __local float *sums,
                        Epilogue *epilogue) {
    ALL_REDUCERS(it, thread, add_splits(it, (const __global float4 *)partials, splits, first_line, end, thread, sums));
    ALL_REDUCERS(it, thread, (discard_partials(it, partials, splits, first_line, end, thread), emit_totals(it, sums, first_line, end, thread, epilogue)));
}

// The lines of so many rows of tiles, counting those of all groups.
INLINE uint lines_of_rows(const Reduction it, uint rows) {
    return (rows / TILE_ROWS * it.outers + rows % TILE_ROWS * OUT_BLOCKS * 64) * outer_lines(it);
}

// With REDUCES_EARLY, the packers go on to reduce each row of tiles that is complete before the last wave. Its
// partial sums are then still in the L2, and the tensor cores are busy with later rows.
INLINE void reduce_early_rows(const __global float *partials, BatchShape batch, __global Counters *counters, __local float *sums,
                              Epilogue *epilogue) {
    const Reduction it = EARLY_REDUCTION;
    uint end = lines_of_rows(it, batch.early_rows), complete = 0;
    for (uint first_line = get_group_id(0) * it.lines; first_line < end; first_line += WORK_GROUPS * it.lines) {
        for (; lines_of_rows(it, complete) < min(first_line + it.lines, end); complete++)
            wait_for_count(row_counter(counters, batch, complete), TILE_COLUMNS * batch.splits);
        reduce_pass(it, partials, batch.splits, first_line, end, sums, epilogue);
    }
    close_epilogue(epilogue);
}

INLINE void reduce_from(const Reduction it, const __global float *partials, uint splits, uint start, uint first_pass, __local float *sums,
                        Epilogue *epilogue) {
    for (uint first_line = start + first_pass * it.lines; first_line < all_lines(it); first_line += WORK_GROUPS * it.lines)
        reduce_pass(it, partials, splits, first_line, all_lines(it), sums, epilogue);
}

// For the consumers, once all partial sums are stored.
INLINE void reduce_the_rest(const __global float *partials, const __global float *bias_partials, BatchShape batch, __local float *sums,
                            Epilogue *weights, Epilogue *bias) {
    const Reduction it = WEIGHT_REDUCTION;
    if (REDUCES) reduce_from(it, partials, batch.splits, REDUCES_EARLY ? lines_of_rows(it, batch.early_rows) : 0, get_group_id(0), sums, weights);
    close_epilogue(weights);
#if SUMS_BIAS
    // The last work-groups have the least of the weights.
    reduce_from((Reduction)BIAS_REDUCTION, bias_partials, batch.splits * BIAS_TURNS, 0, WORK_GROUPS - 1 - get_group_id(0), sums, bias);
    close_epilogue(bias);
#endif
}
