// The twin of kernels/hopper/windowed.cl and its pipeline, in three launches as the twin of wgmma.cl is.
// The first consumers fill each stage when they wait for it.

#include "hopper/roles.h"
#include "hopper/grid.h"

#define OPERAND_BYTES 2
#define EPILOGUE_WIDTH 4
#include "common/epilogue.h"
#include "hopper/windowed_tile.h"
#include "hopper/tasks.h"
#include "hopper/ptx.h"
#include "hopper/tensor_map.h"
#include "hopper/pieces.h"

typedef struct {
    const __global ushort *x, *dy;
    const __global uchar *maps;
    uint splits;
    int stage;
} Pipeline;

#define release_stage(pipeline, back)
#define advance_stage(pipeline) (pipeline)->stage = ((pipeline)->stage + 1) % STAGES
#define load_box(pipeline, box, to, map, at) copy_box(*(__global TensorMap *)(map), (Copy){{at[0], at[1], at[2], at[3], at[4]}}, to)

#include "hopper/windowed_fill.h"

// Inlined, its loops would be given barriers by PoCL that only some threads reach.
static __attribute__((noinline)) void fill_share(Pipeline pipeline, __local uchar *stage, Task task, uint step, uint thread) {
    Inputs inputs = {pipeline.x, pipeline.dy, pipeline.maps};
    if (thread < PRODUCER_THREADS) fill_stage(&pipeline, stage, inputs, task, task.split + step * pipeline.splits, thread);
}

#define wait_full(pipeline)                                          \
    do {                                                             \
        barrier(CLK_LOCAL_MEM_FENCE);                                \
        fill_share(*pipeline, stage, task, step, get_local_id(0));   \
        barrier(CLK_LOCAL_MEM_FENCE);                                \
    } while (0)

#include "hopper/reduce.h"
#include "hopper/store.h"
#include "hopper/handover.h"
#include "hopper/bias.h"
#include "hopper/windowed_multiply.h"
#include "hopper/mainloop.h"

#define PARAMETERS                                                                                \
    const __global ushort *x, const __global ushort *dy, __global uchar *maps, BatchShape batch,  \
    __global Counters *counters, __global float4 *handed, __global float *partials,                \
    __global float *bias_partials, EPILOGUES, __global Copy *notes

__kernel void preparing(PARAMETERS) {
    if (get_global_id(0) < 2) write_map(get_global_id(0), maps, 0, dy, batch);
}

__kernel void multiplying(PARAMETERS) {
    __local uchar shared[SHARED_BYTES] __attribute__((aligned(1024)));
    clear_windows(shared);
    write_ones(shared);
    Epilogue weights = OPEN_EPILOGUE(weight);
    multiply_tasks((Pipeline){x, dy, maps, batch.splits}, shared, batch, counters, handed, partials, bias_partials, &weights);
    close_epilogue(&weights);
}

__kernel void reducing(PARAMETERS) {
    __local float4 sums[ONES_OFFSET / 16];
    Epilogue weights = OPEN_EPILOGUE(weight), bias = OPEN_EPILOGUE(bias);
    reduce_the_rest(partials, bias_partials, batch, (__local float *)sums, &weights, &bias);
}
