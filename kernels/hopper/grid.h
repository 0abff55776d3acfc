// How work-groups wait for one another. All are resident, since there is at most one for each SM.
// The counters only order the work, so no sum depends on timing. A launch finds them at zero, and leaves them so.

typedef struct {
    uint barrier;     // arrivals at the grid barrier, and then departures from it
    uint left;        // warps that are done with `progress`
    // The work-groups that have packed each round; then the stored tasks of each early row of tiles; then the flags
    // of handover.h.
    uint progress[];
} Counters;

#define row_counter(counters, batch, row) (counters->progress + batch.rounds + (row))

// Some seconds. Should another program keep a work-group off the chip, an error is better than a hang.
#define MOST_POLLS (1 << 24)

INLINE void count_poll(uint *polls) {
    if (++*polls == MOST_POLLS) asm volatile("trap;");
}

INLINE uint acquire_count(__global uint *counter) {
    uint count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"((ulong)counter) : "memory");
    return count;
}

INLINE void wait_for_count(__global uint *counter, uint goal) {
    for (uint polls = 0; acquire_count(counter) < goal;) count_poll(&polls);
}

INLINE void announce(__global uint *counter) {
    if (get_local_id(0) % 32 == 0) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"((ulong)counter) : "memory");
}

// For a whole warp, whose stores the warp that takes the flag then sees.
INLINE void raise_flag(__global uint *flag) {
    warp_barrier();
    announce(flag);
}

INLINE void take_flag(__global uint *flag) {
    wait_for_count(flag, 1);
    warp_barrier();
    if (get_local_id(0) % 32 == 0) *flag = 0;
}

// For the consumers of all work-groups. The last departure wraps the counter to zero.
INLINE void grid_barrier(__global Counters *counters) {
    consumers_barrier();
    if (get_local_id(0) == 0) {
        announce(&counters->barrier);
        wait_for_count(&counters->barrier, WORK_GROUPS);
        asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"((ulong)&counters->barrier), "n"(2 * WORK_GROUPS - 1) : "memory");
    }
    consumers_barrier();
}

// A release waits for memory, so it has a warp of its own rather than hold up a packer or a consumer.
INLINE void announce_progress(__global Counters *counters, BatchShape batch) {
    for (uint round = 0; round < batch.rounds; round++) {
        packers_barrier();
        announce(counters->progress + round);
    }
    FOR_EACH_TASK(index) {
        if (!is_early_task(index, batch)) continue;
        stored_barrier();
        announce(row_counter(counters, batch, index / (TILE_COLUMNS * batch.splits)));
    }
}

// `complete` is the rounds that this warp knows to be packed. Each lane watches one round, so that a loader that
// has fallen behind need not ask again soon.
INLINE void wait_for_rounds(__global Counters *counters, uint rounds, uint needed, uint *complete) {
    if (*complete >= needed) return;
    for (uint polls = 0; *complete < needed; count_poll(&polls)) {
        uint round = *complete + get_local_id(0) % 32, lanes;
        uint over = round < rounds && acquire_count(counters->progress + round) == WORK_GROUPS;
        asm volatile("{ .reg .pred over; setp.ne.u32 over, %1, 0; vote.sync.ballot.b32 %0, over, -1; }" : "=r"(lanes) : "r"(over));
        *complete += popcount(lanes);
    }
    warp_barrier();
    asm volatile("fence.proxy.async.global;" ::: "memory");
}

// For the loaders, the announcer and with REDUCES_EARLY one packer. The last of them on the chip clears `progress`.
INLINE void leave_progress(__global Counters *counters, BatchShape batch) {
    const uint last = (FIRST_REFORMATTER + REDUCES_EARLY) * WORK_GROUPS - 1;
    uint lane = get_local_id(0) % 32, before = 0;
    warp_barrier();
    if (lane == 0) asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"((ulong)&counters->left), "r"(last) : "memory");
    warp_barrier();
    if (warp_uniform(before) == last)
        for (uint i = lane; i < batch.rounds + batch.early_rows; i += 32) counters->progress[i] = 0;
}
