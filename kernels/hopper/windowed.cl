// The weight gradient of a 16-bit channels-first convolution on Hopper's tensor cores, with no packed copy.
//
// wgmma can read such a `dy` as it is stored. It cannot read `x`, where a tap may start at any pixel, but it takes
// one operand from registers. So each stage holds a window of `x`, from which the consumers gather that operand.
// The tasks, the pipeline and the reduction are those of wgmma.cl.

#include "common/tensor.h"
#include "hopper/windowed_tile.h"
#include "hopper/tasks.h"
#include "hopper/ptx.h"

#define EPILOGUE_WIDTH 4
#include "common/epilogue.h"
#include "hopper/roles.h"
#include "hopper/grid.h"
#include "hopper/tensor_map.h"
#include "hopper/pieces.h"
#include "hopper/pipeline.h"
#include "hopper/windowed_fill.h"
#include "hopper/reduce.h"
#include "hopper/store.h"
#include "hopper/handover.h"
#include "hopper/bias.h"
#include "hopper/windowed_multiply.h"
#include "hopper/mainloop.h"

INLINE void fill_tasks(Pipeline pipeline, __local uchar *shared, Inputs inputs, BatchShape batch) {
    FOR_EACH_TASK(next) {
        Task task = task_at(next, batch);
        for (uint step = task.first; step < task.end; step++) {
            wait_empty(&pipeline);
            __local uchar *stage = shared + pipeline.stage * STAGE_BYTES;
            fill_stage(&pipeline, stage, inputs, task, task.split + step * batch.splits, this_thread() % PRODUCER_THREADS);
            warp_barrier();  // keeps the loop in uniform registers
            arrive_after_copies(pipeline.full + pipeline.stage);
            advance_stage(&pipeline);
        }
    }
    wait_for_copies();
}

__kernel __attribute__((reqd_work_group_size(CONSUMER_THREADS + PRODUCER_THREADS, 1, 1)))
void windowed_gradient(const __global ushort *x, const __global ushort *dy, __global uchar *maps, BatchShape batch,
                       __global Counters *counters, __global float4 *handed, __global float *partials,
                       __global float *bias_partials, EPILOGUES) {
    __local uchar shared[SHARED_BYTES] __attribute__((aligned(1024)));
    __local uchar map_drafts[2 * TENSOR_MAP_BYTES] __attribute__((aligned(TENSOR_MAP_BYTES)));
    __local ulong mbarriers[2 * STAGES];
    start_with_registers(START_REGISTERS);
    Pipeline pipeline = pipeline_at(mbarriers, STAGES);

    int producer = producer_warp();
    if (producer >= 0) {
        maps += get_group_id(0) * 2 * TENSOR_MAP_BYTES;
        write_map(producer, maps, map_drafts, dy, batch);
        give_up_registers(PRODUCER_REGISTERS);
        wait_for_setup();
        fill_tasks(pipeline, shared, (Inputs){x, dy, maps}, batch);
    } else {
        open_pipeline(pipeline, PRODUCER_THREADS + DY_BY_TMA, CONSUMER_THREADS / 32);
        clear_windows(shared);
        write_ones(shared);
        finish_setup();
        claim_registers(CONSUMER_REGISTERS);
        Epilogue weights = OPEN_EPILOGUE(weight), bias = OPEN_EPILOGUE(bias);
        multiply_tasks(pipeline, shared, batch, counters, handed, partials, bias_partials, &weights);
        if (REDUCES || SUMS_BIAS) grid_barrier(counters);
        reduce_the_rest(partials, bias_partials, batch, (__local float *)shared, &weights, &bias);
    }
}
