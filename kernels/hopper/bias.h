// The bias gradient is the product of dy with ones. BIAS_TURNS warpgroups, of different tiles, take each block of
// 64 outputs by turns, so that none falls behind. The kernel's `bias_share` says which, and each leaves a partial sum.

#define ONES (IS(OPERAND_TYPE, float32) ? 0x3F800000u : IS(OPERAND_TYPE, float16) ? 0x3C003C00u : 0x3F803F80u)

typedef struct {
    bool exists;
    uint turn;
    int first, end;  // outputs
} BiasShare;

// For the consumers, with a barrier after it.
INLINE void write_ones(__local uchar *shared) {
    for (int i = get_local_id(0); SUMS_BIAS && i < (SLABS_OFFSET - ONES_OFFSET) / 4; i += CONSUMER_THREADS)
        ((__local uint *)(shared + ONES_OFFSET))[i] = ONES;
    fence_for_wgmma();
}

INLINE bool is_turn(BiasShare share, uint step) { return SUMS_BIAS && share.exists && step % BIAS_TURNS == share.turn; }

INLINE void store_bias(float2 sums, Task task, BiasShare share, __global float *partials) {
    int lane = get_local_id(0) % 32, out = share.first + get_local_id(0) / 32 % 4 * 16 + lane / 4 + lane % 4 * 8;
    long first = (task.split * (long)BIAS_TURNS + share.turn) * CEIL_DIV(GROUPS * OUT_CHANNELS, 32) * 32 + task.group * OUT_CHANNELS;
    if (share.exists && lane % 4 < 2 && out < share.end) partials[first + out] = lane % 4 ? sums.y : sums.x;
}
