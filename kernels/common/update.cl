// The elementwise passes over a finished gradient: its norm, the clipping factor, and the optimizer's update.
//
// A work-group takes one block of BLOCK elements and leaves that block's `Statistics`. The blocks do not depend
// on how a parameter is cut into pieces, so neither do the norms.

#include "common/epilogue.h"

#define WIDTH EPILOGUE_WIDTH
typedef JOIN(ushort, WIDTH) Shorts;
typedef JOIN(uint, WIDTH) Words;

// Work-item 0 gets the sum over the work-group.
INLINE Statistics group_total(Statistics own, __local Statistics *shared) {
#if GROUP_SIZE > 1
    int item = get_local_id(0);
    for (int upper = GROUP_SIZE / 2; upper; upper /= 2) {
        if (item >= upper && item < 2 * upper) shared[item] = own;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < upper) own += shared[item + upper];
    }
#endif
    return own;
}

INLINE Lanes widen(Shorts bits, int type) {
    if (type == bfloat16_code) return JOIN(as_float, WIDTH)(JOIN(convert_uint, WIDTH)(bits) << 16);
    return JOIN(vload_half, WIDTH)(0, (const half *)&bits);
}

// Rounds to nearest even.
INLINE Shorts narrow(Lanes values, int type) {
    if (type == bfloat16_code) {
        Words bits = JOIN(as_uint, WIDTH)(values);
        return JOIN(convert_ushort, WIDTH)(select((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, (Words)0x7FC0, isnan(values)));
    }
    Shorts bits;
    JOIN(JOIN(vstore_half, WIDTH), _rte)(values, 0, (half *)&bits);
    return bits;
}

typedef union {
    Shorts all;
    ushort each[WIDTH];
} ShortArray;

INLINE Lanes load_stored(__global const uchar *array, long index, int count, int type) {
    if (type == float32_code) return load_lanes((__global const float *)array, index, count);
    __global const ushort *at = (__global const ushort *)array + index;
    if (count >= WIDTH) return widen(JOIN(vload, WIDTH)(0, at), type);
    ShortArray bits;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) bits.each[i] = i < count ? at[i] : 0;
    return widen(bits.all, type);
}

// Returns the values as they were stored.
INLINE Lanes store_rounded(__global uchar *array, long index, int count, int type, Lanes values) {
    if (type == float32_code) {
        store_lanes((__global float *)array, index, count, values);
        return values;
    }
    __global ushort *at = (__global ushort *)array + index;
    ShortArray bits = {narrow(values, type)};
    if (count >= WIDTH) JOIN(vstore, WIDTH)(bits.all, 0, at);
    else {
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            if (i < count) at[i] = bits.each[i];
    }
    return widen(bits.all, type);
}

// A group's part of a grouped layer's gradient can start anywhere, so this load assumes no alignment.
INLINE Lanes load_gradient(__global const float *gradient, Piece piece, long index, int count) {
    if (piece.gradient % WIDTH == 0) return load_lanes(gradient + piece.gradient, index, count);
    LaneArray lanes;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) lanes.each[i] = i < count ? gradient[piece.gradient + index + i] : 0;
    return lanes.all;
}

#define FLOATS(buffer, offset) ((__global float *)((buffer) + (offset)))
#define LOAD_OR_ZERO(buffer, offset) ((buffer) ? load_lanes(FLOATS(buffer, offset), index, count) : (Lanes)0)

// Each pass does a work-item's share of a block in a function, which a CPU's compiler then sees only once.
#if GROUP_SIZE == 1
#define PASS OUTLINED
#else
#define PASS INLINE
#endif
#define OWN_START ((long)get_group_id(0) * BLOCK + get_local_id(0) * WIDTH)
#define FOR_EACH_RUN_OF_BLOCK(elements) \
    for (long index = start, end = min(start - start % BLOCK + BLOCK, elements); index < end; index += GROUP_SIZE * WIDTH)

#if WITH_OTHER_PASSES
// The statistics of the scaled gradient alone. It is also written to `recorded`, unless that is null.
PASS Statistics measure_runs(long start, Piece piece, float scale, __global const float *gradient, __global uchar *recorded) {
    Squares squares = NO_SQUARES;
    FOR_EACH_RUN_OF_BLOCK(piece.count) {
        int count = min(end - index, (long)WIDTH);
        Lanes values = scaled(scale, load_gradient(gradient, piece, index, count));
        add_squares(&squares, values);
        if (recorded) store_lanes(FLOATS(recorded, piece.recorded), index, count, values);
    }
    return (Statistics)(square_totals(squares), (float4)0);
}

__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void measure(Piece piece, float scale, __global const float *gradient, __global uchar *recorded, __global Statistics *statistics) {
    __local Statistics shared[GROUP_SIZE];
    Statistics own = measure_runs(OWN_START, piece, scale, gradient, recorded);
    Statistics total = group_total(own, shared);
    if (get_local_id(0) == 0) statistics[piece.first_block + get_group_id(0)] = total;
}

// The factor of torch.nn.utils.clip_grad_norm_. Beside its epsilon, the small squares do not count.
__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void clip_factor(__global const Statistics *statistics, long blocks, float limit, float epsilon, __global float *factor) {
    __local Statistics shared[GROUP_SIZE];
    Statistics sum = 0, lost = 0;
    for (long block = get_local_id(0); block < blocks; block += GROUP_SIZE) {
        Statistics corrected = statistics[block] + lost, next = sum + corrected;
        lost = corrected - (next - sum);
        sum = next;
    }
    Statistics total = group_total(sum, shared);
    if (get_local_id(0)) return;
    float medium = total.s1, large = total.s2;
    if (large > 0) *factor = fmin(1, limit / sqrt(large + medium * LARGE_SCALE * LARGE_SCALE) * LARGE_SCALE);
    else *factor = fmin(1, limit / (sqrt(medium) + epsilon));
}

// Adds a gradient that was given whole to a running sum. Without `lost`, it is the sum's first term.
PASS void accumulate_runs(long start, Piece piece, float scale, __global const uchar *given, __global float *sums, __global float *lost) {
    FOR_EACH_RUN_OF_BLOCK(piece.count) {
        int count = min(end - index, (long)WIDTH);
        LaneArray term = {scaled(scale, load_stored(given, index, count, piece.type))}, carry = {(Lanes)0}, sum = term;
        if (lost) {
            sum.all = load_gradient(sums, piece, index, count);
            carry.all = load_gradient(lost, piece, index, count);
            add_compensated(&sum.all, &carry.all, term.all);
        }
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            if (i < count) sums[piece.gradient + index + i] = sum.each[i];
            if (i < count && lost) lost[piece.gradient + index + i] = carry.each[i];
        }
    }
}

__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void accumulate(Piece piece, float scale, __global const uchar *given, __global float *sums, __global float *lost) {
    accumulate_runs(OWN_START, piece, scale, given, sums, lost);
}
#endif

#if WITH_UPDATE
// The old and new buffers may be the same. An old slot that is null reads as zeros, and a new one is not kept.
PASS Statistics update_runs(long start, Piece piece, Coefficients c, __global const float *gradient, __global const float *clip_factor,
            __global uchar *old_values, __global uchar *old_master, __global uchar *old_slot0, __global uchar *old_slot1, __global uchar *old_slot2,
            __global uchar *new_values, __global uchar *new_master, __global uchar *new_slot0, __global uchar *new_slot1, __global uchar *new_slot2,
            __global uchar *recorded, __global uchar *deltas) {
    Squares gradient_squares = NO_SQUARES, delta_squares = gradient_squares;
    float clip = clip_factor ? *clip_factor : 1;
    FOR_EACH_RUN_OF_BLOCK(piece.count) {
        int count = min(end - index, (long)WIDTH);
        State state = {
            load_stored(old_values + piece.values, index, count, piece.type),
            LOAD_OR_ZERO(old_slot0, piece.slots[0]),
            RULE_SLOTS > 1 ? LOAD_OR_ZERO(old_slot1, piece.slots[1]) : (Lanes)0,
            RULE_SLOTS > 2 ? LOAD_OR_ZERO(old_slot2, piece.slots[2]) : (Lanes)0,
        };
        if (old_master) {
            // Where another program has changed the parameter since, its value wins.
            Lanes master = load_lanes(FLOATS(old_master, piece.master), index, count);
            state.value = select(state.value, master, widen(narrow(master, piece.type), piece.type) == state.value);
        }
        Lanes values = scaled(c.scale, load_gradient(gradient, piece, index, count));
        Lanes delta = first_lanes(advance(c, &state, clip * values, new_slot2 != 0), count);
        state.value += delta;
        add_squares(&gradient_squares, values);
        add_squares(&delta_squares, delta);

        check_finite(&gradient_squares, first_lanes(store_rounded(new_values + piece.values, index, count, piece.type, state.value), count));
        if (new_master) store_lanes(FLOATS(new_master, piece.master), index, count, state.value);
#define STORE_SLOT(k)                                                                  \
    if (RULE_SLOTS > k && new_slot##k) {                                               \
        store_lanes(FLOATS(new_slot##k, piece.slots[k]), index, count, state.slot##k); \
        check_finite(&delta_squares, first_lanes(state.slot##k, count));               \
    }
        STORE_SLOT(0) STORE_SLOT(1) STORE_SLOT(2)
        if (recorded) store_lanes(FLOATS(recorded, piece.recorded), index, count, values);
        if (deltas) store_lanes(FLOATS(deltas, piece.deltas), index, count, delta);
    }
    return (Statistics)(square_totals(gradient_squares), square_totals(delta_squares));
}

__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void update(Piece piece, Coefficients c, __global const float *gradient, __global const float *clip_factor,
            __global uchar *old_values, __global uchar *old_master, __global uchar *old_slot0, __global uchar *old_slot1, __global uchar *old_slot2,
            __global uchar *new_values, __global uchar *new_master, __global uchar *new_slot0, __global uchar *new_slot1, __global uchar *new_slot2,
            __global uchar *recorded, __global uchar *deltas, __global Statistics *statistics) {
    __local Statistics shared[GROUP_SIZE];
    Statistics own = update_runs(OWN_START, piece, c, gradient, clip_factor, old_values, old_master, old_slot0, old_slot1, old_slot2,
                                 new_values, new_master, new_slot0, new_slot1, new_slot2, recorded, deltas);
    Statistics total = group_total(own, shared);
    if (get_local_id(0) == 0) statistics[piece.first_block + get_group_id(0)] = total;
}
#endif
