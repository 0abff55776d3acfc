// The twin of kernels/hopper/wgmma.cl. PoCL cannot run roles or work-groups side by side, so the parts are three
// launches, one after another.

#include "hopper/roles.h"
#include "hopper/grid.h"

#define EPILOGUE_WIDTH 4
#include "common/epilogue.h"
#include "hopper/tile.h"
#include "hopper/tasks.h"
#include "hopper/ptx.h"
#include "hopper/tensor_map.h"
#include "hopper/pieces.h"
#include "hopper/convert.h"
#include "hopper/pipeline.h"
#include "hopper/pack.h"
#include "hopper/load.h"
#include "hopper/head.h"
#include "hopper/reduce.h"
#include "hopper/store.h"
#include "hopper/handover.h"
#include "hopper/bias.h"
#include "hopper/multiply.h"
#include "hopper/mainloop.h"

#define PARAMETERS                                                                                          \
    const __global uchar *x, __global uint4 *packed_x, const __global uchar *dy, __global uint4 *packed_dy, \
    __global uchar *maps, BatchShape batch, __global Counters *counters, __global float4 *handed,           \
    __global float *partials, __global float *bias_partials, EPILOGUES, __global Copy *notes

__kernel void preparing(PARAMETERS) {
    if (get_global_id(0) < 2)
        write_map(get_global_id(0), maps, 0, PACKS_X ? (const __global uchar *)packed_x : x, PACKS_DY ? (const __global uchar *)packed_dy : dy, batch);
    for (int warp = get_local_id(0) / 32; warp < REFORMATTING_WARPS; warp += CONSUMER_THREADS / 32)
        pack_tensors(x, packed_x, dy, packed_dy, batch, warp);
}

__kernel void multiplying(PARAMETERS) {
    __local uchar shared[SHARED_BYTES] __attribute__((aligned(1024)));
    __local ulong box_maps[BOXES];
    notes += get_group_id(0) * MOST_NOTES;
    Pipeline operands = {notes, shared, box_maps, STAGES, 0, 0}, raw = {notes, shared, box_maps, RAW_STAGES, 0, 0};
    if (get_local_id(0) < BOXES) box_maps[get_local_id(0)] = 0;
    write_ones(shared);
    if (HEAD_STAGES) operands.head_stages = copy_head(operands, shared, x, dy, batch, false);
    if (LATE_BOXES && get_local_id(0) >= 128) copy_head(operands, shared, x, dy, batch, true);
    barrier(CLK_LOCAL_MEM_FENCE);
    load_tasks(get_local_id(0), CONVERTS ? raw : operands, shared, maps, batch, counters);
    Epilogue weights = OPEN_EPILOGUE(weight);
    multiply_tasks(operands, shared, batch, counters, handed, partials, bias_partials, &weights);
    close_epilogue(&weights);
}

__kernel void reducing(PARAMETERS) {
    __local float4 sums[ONES_OFFSET / 16];
    Epilogue weights = OPEN_EPILOGUE(weight), bias = OPEN_EPILOGUE(bias);
    if (REDUCES_EARLY) reduce_early_rows(partials, batch, counters, (__local float *)sums, &weights);
    reduce_the_rest(partials, bias_partials, batch, (__local float *)sums, &weights, &bias);
}
