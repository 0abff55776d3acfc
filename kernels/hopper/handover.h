// With STREAM_K, each consumer warp passes the sums of a task's start to the same warp of the next work-group.
// They lie in the order of the accumulators, since nothing else reads them.

#define HANDED_VECTORS (MMA_COLUMNS / 8)

INLINE __global float4 *handed_sums(__global float4 *handed, uint work_group) {
    return handed + work_group * (HANDED_VECTORS + 1) * CONSUMER_THREADS + this_thread();
}

INLINE __global uint *handover_flag(__global Counters *counters, BatchShape batch, uint work_group) {
    return row_counter(counters, batch, batch.early_rows) + (work_group * CONSUMER_THREADS + this_thread()) / 32;
}

INLINE void hand_over(const float *accumulators, const float *bias, __global float4 *handed, __global Counters *counters, BatchShape batch) {
    __global float4 *sums = handed_sums(handed, get_group_id(0));
    UNROLL for (int i = 0; i < HANDED_VECTORS; i++)
        sums[i * CONSUMER_THREADS] = (float4)(accumulators[4 * i], accumulators[4 * i + 1], accumulators[4 * i + 2], accumulators[4 * i + 3]);
    if (SUMS_BIAS) sums[HANDED_VECTORS * CONSUMER_THREADS].lo = (float2)(bias[0], bias[2]);
    raise_flag(handover_flag(counters, batch, get_group_id(0)));
}

INLINE void take_over(float *accumulators, float *bias, __global float4 *handed, __global Counters *counters, BatchShape batch) {
    const __global float4 *sums = handed_sums(handed, get_group_id(0) - 1);
    take_flag(handover_flag(counters, batch, get_group_id(0) - 1));
    UNROLL for (int i = 0; i < HANDED_VECTORS; i++) {
        LaneArray start = {sums[i * CONSUMER_THREADS]};
        UNROLL for (int lane = 0; lane < 4; lane++) accumulators[4 * i + lane] += start.each[lane];
    }
    if (SUMS_BIAS) {
        float2 start = sums[HANDED_VECTORS * CONSUMER_THREADS].lo;
        bias[0] += start.x;
        bias[2] += start.y;
    }
}
