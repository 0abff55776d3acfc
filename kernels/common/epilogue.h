// The epilogue of every gradient kernel: it adds a finished gradient to a running sum (RULE is SUM), or takes it
// through an optimizer into the parameter. A kernel that takes EPILOGUES calls `emit` once for each run of up to
// EPILOGUE_WIDTH elements, by their stored index.

#include "common/tensor.h"

#if EPILOGUE_WIDTH == 1
typedef float Lanes;
#else
typedef JOIN(float, EPILOGUE_WIDTH) Lanes;
#endif

#include "common/optimizers.h"
#include "common/squares.h"

// An optimizer reads the old arrays and writes the others, which may be the same. A running sum has no old ones.
typedef struct {
    __global const float *old_values, *old_slot0, *old_slot1, *old_slot2;  // a null slot reads as zeros
    __global float *values, *slot0, *slot1, *slot2;                        // a null slot is not kept
    __global Statistics *statistics;
    Coefficients settings;
    Squares gradient_squares, delta_squares;
} Epilogue;

#define EPILOGUE_PARAMETERS(name)                                                              \
    __global const float *name##_old_values, __global const float *name##_old_slot0,           \
    __global const float *name##_old_slot1, __global const float *name##_old_slot2,            \
    __global float *name##_values, __global float *name##_slot0, __global float *name##_slot1, \
    __global float *name##_slot2, __global Statistics *name##_statistics, Coefficients name##_settings
#define EPILOGUES EPILOGUE_PARAMETERS(weight), EPILOGUE_PARAMETERS(bias)
// As in `Epilogue epilogue = OPEN_EPILOGUE(weight);`
#define OPEN_EPILOGUE(name)                                                   \
    {name##_old_values, name##_old_slot0, name##_old_slot1, name##_old_slot2, \
     name##_values, name##_slot0, name##_slot1, name##_slot2, name##_statistics, name##_settings, NO_SQUARES, NO_SQUARES}

typedef union {
    Lanes all;
    float each[EPILOGUE_WIDTH];
} LaneArray;

// With EPILOGUE_ALIGNED, a kernel promises that every full run starts at a multiple of EPILOGUE_WIDTH.
#if EPILOGUE_WIDTH == 1 || defined(EPILOGUE_ALIGNED)
#define LOAD_LANES(at) (*(__global const Lanes *)(at))
#define STORE_LANES(lanes, at) (*(__global Lanes *)(at) = (lanes))
#else
#define LOAD_LANES(at) JOIN(vload, EPILOGUE_WIDTH)(0, at)
#define STORE_LANES(lanes, at) JOIN(vstore, EPILOGUE_WIDTH)(lanes, 0, at)
#endif

#ifndef STORE_RUN  // A kernel may have a better way to store a full run.
#define STORE_RUN STORE_LANES
#endif

static inline Lanes load_lanes(__global const float *plane, long index, int count) {
    if (count >= EPILOGUE_WIDTH) return LOAD_LANES(plane + index);
    LaneArray lanes;
#pragma unroll
    for (int i = 0; i < EPILOGUE_WIDTH; i++) lanes.each[i] = i < count ? plane[index + i] : 0;
    return lanes.all;
}

static inline void store_lanes(__global float *plane, long index, int count, Lanes values) {
    LaneArray lanes = {values};
    if (count >= EPILOGUE_WIDTH) {
        STORE_RUN(values, plane + index);
        return;
    }
#pragma unroll
    for (int i = 0; i < EPILOGUE_WIDTH; i++)
        if (i < count) plane[index + i] = lanes.each[i];
}

static inline Lanes first_lanes(Lanes values, int count) {
    if (count >= EPILOGUE_WIDTH) return values;
    LaneArray lanes = {values};
#pragma unroll
    for (int i = 0; i < EPILOGUE_WIDTH; i++) lanes.each[i] = i < count ? lanes.each[i] : 0;
    return lanes.all;
}

// Kahan's step: `lost` carries what rounding took from `sum` into the next term.
static inline void add_compensated(Lanes *sum, Lanes *lost, Lanes term) {
    Lanes corrected = term + *lost, next = *sum + corrected;
    *lost = corrected - (next - *sum);
    *sum = next;
}

// `emit` in two halves, so that a kernel can have many fetches in flight.
static inline State fetch(const Epilogue *epilogue, long index, int count) {
    State state = {(Lanes)0, (Lanes)0, (Lanes)0, (Lanes)0};
#if RULE == SUM
    // A sum's first term has no slot, and nothing to be added to.
    if (epilogue->slot0) state.value = load_lanes(epilogue->values, index, count);
    if (epilogue->slot0) state.slot0 = load_lanes(epilogue->slot0, index, count);
#else
    state.value = load_lanes(epilogue->old_values, index, count);
    if (epilogue->old_slot0) state.slot0 = load_lanes(epilogue->old_slot0, index, count);
    if (RULE_SLOTS > 1 && epilogue->old_slot1) state.slot1 = load_lanes(epilogue->old_slot1, index, count);
    if (RULE_SLOTS > 2 && epilogue->old_slot2) state.slot2 = load_lanes(epilogue->old_slot2, index, count);
#endif
    return state;
}

static inline void deliver(Epilogue *epilogue, long index, int count, State state, Lanes gradient) {
    gradient = scaled(epilogue->settings.scale, first_lanes(gradient, count));
#if RULE == SUM
    if (epilogue->slot0) add_compensated(&state.value, &state.slot0, gradient);
    else state.value = gradient;
#else
    Lanes delta = first_lanes(advance(epilogue->settings, &state, gradient, epilogue->slot2 != 0), count);
    state.value += delta;
    add_squares(&epilogue->gradient_squares, gradient);
    add_squares(&epilogue->delta_squares, delta);
    check_finite(&epilogue->gradient_squares, first_lanes(state.value, count));
    if (epilogue->slot0) check_finite(&epilogue->delta_squares, first_lanes(state.slot0, count));
    if (RULE_SLOTS > 1 && epilogue->slot1) check_finite(&epilogue->delta_squares, first_lanes(state.slot1, count));
    if (RULE_SLOTS > 2 && epilogue->slot2) check_finite(&epilogue->delta_squares, first_lanes(state.slot2, count));
#endif
    store_lanes(epilogue->values, index, count, state.value);
    if (epilogue->slot0) store_lanes(epilogue->slot0, index, count, state.slot0);
    if (RULE_SLOTS > 1 && epilogue->slot1) store_lanes(epilogue->slot1, index, count, state.slot1);
    if (RULE_SLOTS > 2 && epilogue->slot2) store_lanes(epilogue->slot2, index, count, state.slot2);
}

static inline void emit(Epilogue *epilogue, long index, int count, Lanes gradient) {
    deliver(epilogue, index, count, fetch(epilogue, index, count), gradient);
}

// After a work-item's last `emit`: leaves its share of the norms for the host to add up.
static inline void close_epilogue(const Epilogue *epilogue) {
#if RULE != SUM
    Statistics own = (Statistics)(square_totals(epilogue->gradient_squares), square_totals(epilogue->delta_squares));
    size_t item = get_global_id(0) + get_global_size(0) * (get_global_id(1) + get_global_size(1) * get_global_id(2));
    if (any(own != 0)) epilogue->statistics[item] = own;
#endif
}
