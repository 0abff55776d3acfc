// The weight gradient on Hopper's tensor cores: a persistent, warp-specialised implicit GEMM with split-K, in one
// launch. Producer warps fill a pipeline of stages in shared memory by TMA. Consumer warpgroups multiply them with
// wgmma, one task after another, and at the end add up the partial sums of all work-groups.
//
// A tensor that wgmma cannot read as it is stored passes through more producer warps: with PACKS on its way to a
// copy in global memory, before the TMA, or with CONVERTS from shared memory to shared memory, after it.

#include "common/tensor.h"
#include "hopper/tile.h"
#include "hopper/tasks.h"
#include "hopper/ptx.h"

#define EPILOGUE_WIDTH 4
#if BOUND_BY_WEIGHTS && defined(EPILOGUE_ALIGNED)
#define STORE_RUN store_streaming
#endif
#include "common/epilogue.h"
#include "hopper/roles.h"
#include "hopper/grid.h"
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

INLINE void prefetch_start(const __global uchar *tensor, uint bytes) {
    if (get_local_id(0) % 32 == 0 && bytes) prefetch_to_l2(tensor + get_group_id(0) * bytes, bytes);
}

INLINE void convert_tasks(Pipeline raw, Pipeline operands, __local uchar *shared, BatchShape batch, int thread) {
    FOR_EACH_TASK(next)
        for (Task task = task_at(next, batch); task.first < task.end; task.first++) {
            wait_full(&raw);
            wait_empty(&operands);
            convert_stage(shared + RAW_OFFSET + raw.stage * RAW_STAGE_BYTES, shared + operands.stage * STAGE_BYTES, thread);
            fence_for_wgmma();
            warp_barrier();
            arrive(operands.full + operands.stage);
            arrive(raw.empty + raw.stage);
            advance_stage(&raw);
            advance_stage(&operands);
        }
}

__kernel __attribute__((reqd_work_group_size(CONSUMER_THREADS + PRODUCER_THREADS, 1, 1)))
void wgmma_gradient(const __global uchar *x, __global uint4 *packed_x, const __global uchar *dy, __global uint4 *packed_dy,
                    __global uchar *maps, BatchShape batch, __global Counters *counters, __global float4 *handed,
                    __global float *partials, __global float *bias_partials, EPILOGUES) {
    __local uchar shared[SHARED_BYTES] __attribute__((aligned(1024)));
    __local uchar map_drafts[2 * TENSOR_MAP_BYTES] __attribute__((aligned(TENSOR_MAP_BYTES)));
    __local ulong mbarriers[2 * (STAGES + RAW_STAGES) + HEAD_STAGES];
    start_with_registers(START_REGISTERS);
    Pipeline operands = pipeline_at(mbarriers, STAGES), raw = pipeline_at(mbarriers + 2 * STAGES, RAW_STAGES);

    // The producers write the tensor maps while the consumers set up shared memory.
    int producer = producer_warp();
    if (producer >= 0) {
        // Memory would otherwise idle until the tensor maps are written.
        if (!PACKS && !HEAD_STAGES && producer == 2) prefetch_start(x, batch.x_prefetch);
        if (!PACKS && !HEAD_STAGES && producer == 3) prefetch_start(dy, batch.dy_prefetch);
        maps += get_group_id(0) * 2 * TENSOR_MAP_BYTES;
        write_map(producer, maps, map_drafts, PACKS_X ? (const __global uchar *)packed_x : x,
                  PACKS_DY ? (const __global uchar *)packed_dy : dy, batch);
        give_up_registers(PRODUCER_REGISTERS);
        if (producer < SETUP_WARPS) wait_for_setup();
        int reformatter = producer - FIRST_REFORMATTER;
        if (PACKS && reformatter >= 0) pack_tensors(x, packed_x, dy, packed_dy, batch, reformatter);
        if (CONVERTS && reformatter >= 0) convert_tasks(raw, operands, shared, batch, 32 * reformatter + get_local_id(0) % 32);
        if (PACKS && producer == ANNOUNCER) announce_progress(counters, batch);
        if (producer < LOADER_WARPS) load_tasks(box_to_load(producer), CONVERTS ? raw : operands, shared, maps, batch, counters);
        if (REDUCES_EARLY && reformatter >= 0) {
            Epilogue weights = OPEN_EPILOGUE(weight);
            reduce_early_rows(partials, batch, counters, (__local float *)(shared + EARLY_SUMS_OFFSET), &weights);
        }
        if (PACKS && reformatter < REDUCES_EARLY) leave_progress(counters, batch);
    } else {
        open_pipeline(operands, CONVERTS ? REFORMATTING_WARPS : 1, CONSUMER_THREADS / 32);
        open_pipeline(raw, 1, REFORMATTING_WARPS);
        if (LATE_BOXES && get_local_id(0) % 32 == 0 && get_local_id(0) / 32 < HEAD_STAGES)
            init_mbarrier(late_mbarrier(operands, get_local_id(0) / 32), CONSUMER_THREADS - 128);
        write_ones(shared);
        finish_setup();
        if (HEAD_STAGES) arrive_for_head(operands, copy_head(operands, shared, x, dy, batch, false));
        if (LATE_BOXES && get_local_id(0) >= 128) copy_head(operands, shared, x, dy, batch, true);
        claim_registers(CONSUMER_REGISTERS);
        Epilogue weights = OPEN_EPILOGUE(weight), bias = OPEN_EPILOGUE(bias);
        multiply_tasks(operands, shared, batch, counters, handed, partials, bias_partials, &weights);
        if (REDUCES || SUMS_BIAS) grid_barrier(counters);
        reduce_the_rest(partials, bias_partials, batch, (__local float *)shared, &weights, &bias);
    }
}
