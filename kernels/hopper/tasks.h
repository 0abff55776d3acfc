// Which work-group computes what. A task is one split of K for one tile. The splits take the steps in turn, so that
// all of them move through the batch together, behind the packers.
//
// The work-groups take the tasks in waves. With STREAM_K there is no last, partial wave: its tasks and the first
// wave's are laid end to end and cut into equal lengths. A work-group begins with the start of the task at its upper
// cut, and hands the sums to the next work-group, which ends with the rest of that task.

typedef struct {
    int group, row, column;
    uint split;
    uint first, end;  // this work-group's steps, counted within the task
    bool hands_over, is_last;
} Task;

typedef struct {
    uint task, step;
} Cut;

// Where a work-group's length begins.
INLINE Cut cut_at(uint work_group, BatchShape batch) {
    uint ahead = work_group * batch.surplus;
    return (Cut){work_group + ahead / WORK_GROUPS, ahead % WORK_GROUPS * batch.fewest_steps / WORK_GROUPS};
}

INLINE uint first_task(BatchShape batch) {
    if (!STREAM_K) return get_group_id(0);
    Cut upper = cut_at(get_group_id(0) + 1, batch);
    return upper.step ? upper.task : upper.task - 1;
}

INLINE uint next_task(uint index, BatchShape batch) {
    uint streamed = WORK_GROUPS + batch.surplus;
    if (!STREAM_K || index >= streamed) return index + WORK_GROUPS;
    return index > cut_at(get_group_id(0), batch).task ? index - 1 : streamed + get_group_id(0);
}

#define FOR_EACH_TASK(index) for (uint index = first_task(batch); index < TILES * batch.splits; index = next_task(index, batch))

// Tasks that run side by side take the same steps and, as far as possible, the same channels, so that they share
// their loads in the L2. Where writing the weights takes longest, they take neighbouring weights instead.
INLINE Task place_of(uint index, BatchShape batch) {
    if (REDUCES_EARLY) {  // which needs rows of tiles to finish one after another
        uint row = index / TILE_COLUMNS / batch.splits;
        return (Task){row / TILE_ROWS, row % TILE_ROWS, index % TILE_COLUMNS, index / TILE_COLUMNS % batch.splits};
    }
    uint tile = index % (TILE_ROWS * TILE_COLUMNS);
    bool rows_first = BOUND_BY_WEIGHTS ? OUTS_INNERMOST : TILE_ROWS * OUT_BLOCKS <= TILE_COLUMNS * PANELS * CHUNKS;
    return (Task){
        .group = index % TILES / (TILE_ROWS * TILE_COLUMNS),
        .row = rows_first ? tile % TILE_ROWS : tile / TILE_COLUMNS,
        .column = rows_first ? tile / TILE_ROWS : tile % TILE_COLUMNS,
        .split = index / TILES,
    };
}

INLINE Task task_at(uint index, BatchShape batch) {
    Task task = place_of(index, batch);
    Cut lower = cut_at(get_group_id(0), batch), upper = cut_at(get_group_id(0) + 1, batch);
    task.hands_over = STREAM_K && index == upper.task && upper.step;
    task.is_last = next_task(index, batch) >= TILES * batch.splits;
    task.first = STREAM_K && index == lower.task ? lower.step : 0;
    task.end = task.hands_over ? upper.step : batch.fewest_steps + (task.split < batch.longer_splits);
    return task;
}

// Whether the packers wait for this work-group to store it.
INLINE bool is_early_task(uint index, BatchShape batch) {
    return REDUCES_EARLY && index < batch.early_rows * TILE_COLUMNS * batch.splits && !task_at(index, batch).hands_over;
}
