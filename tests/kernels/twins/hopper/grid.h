// The twin of kernels/hopper/grid.h.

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
