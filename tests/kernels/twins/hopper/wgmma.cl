// The twin of kernels/hopper/wgmma.cl, roles.h and grid.h. PoCL cannot run roles or work-groups side by side,
// so the parts are three launches, one after another. In the last, one thread plays all of a work-group's.

#define ALL_REDUCERS(reduction, thread, part) for (uint thread = 0; thread < reduction.threads; thread++) part
#define stored_barrier()
#define packers_barrier()
#define first_promotion(warpgroup) PROMOTION_STEPS

typedef uint Counters;
#define wait_for_count(counter, goal)
#define row_counter(counters, batch, row) (counters + 2 + batch.rounds + (row))
// Each thread counts for itself. The work-groups start in their order, so the one before is running or done.
#define raise_flag(flag) atomic_inc(flag)
static __attribute__((noinline)) void take_flag(volatile __global uint *flag) {
    while (*flag < 32) {}
    if (atomic_inc(flag) == 63) *flag = 0;
}
// Waiting for a round that never comes would hang the hardware. Here it leaves the boxes unloaded.
#define wait_for_rounds(counters, rounds, needed, complete) if ((needed) > (rounds)) return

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
#include "hopper/mainloop.h"

#define PARAMETERS                                                                                          \
    const __global uchar *x, __global uint4 *packed_x, const __global uchar *dy, __global uint4 *packed_dy, \
    __global uchar *maps, BatchShape batch, __global Counters *counters, __global float4 *handed,           \
    __global float *partials, __global float *bias_partials, EPILOGUES, __global Copy *notes

__kernel void packing(PARAMETERS) {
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
    if (HEAD_STAGES) operands.head_stages = copy_head(operands, shared, x, dy, batch);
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
