// Updates the weights and the bias of every learning rate in one launch, through the epilogue that all steps use.
// The grid's second axis is the rate. Along the first, the blocks of the weights come before those of the bias.

#include "fit/split.h"

typedef struct {
    bool is_bias;
    long start;  // in the arrays of all rates
    int length;
} Block;

INLINE Block own_block(FitShape shape, int most) {
    int weights = shape.outputs * shape.features, weight_blocks = CEIL_DIV((long)weights, most);
    bool is_bias = get_group_id(0) >= weight_blocks;
    int size = is_bias ? shape.outputs : weights, first = (get_group_id(0) - (is_bias ? weight_blocks : 0)) * most;
    return (Block){is_bias, (long)get_group_id(1) * size + first, min(size - first, most)};
}

// The table is [step][rate][weights, bias].
#define COEFFICIENTS(block) table[(step * shape.rates + get_group_id(1)) * 2 + block.is_bias]

// Each block's sum of squares for --clip-norm: plain, and scaled down in case that overflows.
KERNEL squares(int step, __global const Coefficients *table, __global const float *weight_gradient,
               __global const float *bias_gradient, __global float2 *block_squares, FitShape shape) {
    __local float2 shared[GROUP_SIZE];
    Team team = TEAM_OF(GROUP_SIZE, shared);
    Block block = own_block(shape, BLOCK);
    float scale = COEFFICIENTS(block).scale;
    Lanes plain = 0, large = 0;
    FOR_EACH_RUN(team, block.length) {
        Lanes gradient = scale * load_lanes(block.is_bias ? bias_gradient : weight_gradient, block.start + at, count);
        // Small values are left out of the second sum, where they would be slow subnormal numbers.
        Lanes shrunk = select((Lanes)0, gradient, fabs(gradient) > 0x1p24f) * LARGE_SCALE;
        plain = fma(gradient, gradient, plain);
        large = fma(shrunk, shrunk, large);
    }
    float2 sums = team_sums(team, plain, large);
    if (team.member == 0) block_squares[get_group_id(1) * get_num_groups(0) + get_group_id(0)] = sums;
}

// That of torch.nn.utils.clip_grad_norm_, for this work-group's rate.
INLINE float clip_factor(Team team, __global const float2 *block_squares, int blocks, float limit, float epsilon) {
    float2 sums = 0;
    for (int block = team.member; block < blocks; block += team.size)
        sums += block_squares[get_group_id(1) * blocks + block];
    sums = team_reduce(team, sums, false);
    return fmin(1, isinf(sums.x) ? limit / sqrt(sums.y) * LARGE_SCALE : limit / (sqrt(sums.x) + epsilon));
}

// Splits one output's weights for the next forward product. Each work-item reads only what it has itself written.
INLINE void split_row(Team team, Block row, FitShape shape, __global const float *weights, __global half *terms,
                      __global float *scales) {
    Lanes most = 0;
    FOR_EACH_RUN(team, row.length) most = fmax(most, fabs(load_lanes(weights, row.start + at, count)));
    int exponent = clamp((as_int(team_max(team, most)) >> 23) - 127 - SPLIT_EXPONENT, -100, 120);
    long term_stride = (long)shape.rates * shape.outputs * shape.features;
    FOR_EACH_RUN(team, row.length) {
        Lanes values = load_lanes(weights, row.start + at, count) * as_float((127 - exponent) << 23);
        store_split(terms + row.start + at, term_stride, count, values);
    }
    if (team.member == 0) scales[get_group_id(1) * shape.outputs + get_group_id(0)] = as_float((127 + exponent) << 23);
}

KERNEL split_weights(__global const float *weights, __global half *terms, __global float *scales, FitShape shape) {
    __local float2 shared[GROUP_SIZE];
    Team team = TEAM_OF(GROUP_SIZE, shared);
    split_row(team, own_block(shape, shape.features), shape, weights, terms, scales);
}

#define ARRAYS(name) \
    __global float *name##_values, __global float *name##_slot0, __global float *name##_slot1, __global float *name##_slot2
#define OF_BLOCK(array) (block.is_bias ? bias_##array : weight_##array)
#define BLOCK_ARRAYS OF_BLOCK(values), OF_BLOCK(slot0), OF_BLOCK(slot1), OF_BLOCK(slot2)

KERNEL update(int step, __global const Coefficients *table, __global const float *weight_gradient,
              __global const float *bias_gradient, __global const float2 *block_squares, FitShape shape,
              ARRAYS(weight), ARRAYS(bias), int square_blocks, float clip_norm, float clip_epsilon,
              __global half *terms, __global float *scales) {
    __local float2 shared[GROUP_SIZE];
    Team team = TEAM_OF(GROUP_SIZE, shared);
    Block block = own_block(shape, SPLIT ? shape.features : BLOCK);
    Epilogue epilogue = {BLOCK_ARRAYS, BLOCK_ARRAYS, 0, COEFFICIENTS(block)};
    if (block_squares)
        epilogue.settings.scale *= clip_factor(team, block_squares, square_blocks, clip_norm, clip_epsilon);
    FOR_EACH_RUN(team, block.length)
        emit(&epilogue, block.start + at, count, load_lanes(OF_BLOCK(gradient), block.start + at, count));
    if (SPLIT && !block.is_bias) split_row(team, block, shape, weight_values, terms, scales);
}

#if GROUP_SIZE == 1
#pragma clang attribute pop
#endif
