// Warp specialisation. The first CONSUMER_THREADS threads run wgmma, and the warps after them are producers: first
// the loaders, which issue TMA copies, and last any that pack or convert. With PACKS, one between them announces
// to the other work-groups what has been packed or stored.

#define ANNOUNCER LOADER_WARPS
#define FIRST_REFORMATTER (PRODUCER_THREADS / 32 - REFORMATTING_WARPS)

// Negative for a consumer.
INLINE int producer_warp(void) { return warp_uniform(get_local_id(0) / 32) - CONSUMER_THREADS / 32; }

// Neighbouring boxes go to different warps, since a warp issues its copies one by one.
INLINE int box_to_load(int producer) { return producer + get_local_id(0) % 32 * LOADER_WARPS; }

// Warpgroups promote at different steps, so that one of them keeps the tensor cores busy.
INLINE uint first_promotion(int warpgroup) { return PROMOTION_STEPS - warpgroup % 2 * (PROMOTION_STEPS / 2); }

INLINE void consumers_barrier(void) { asm volatile("bar.sync 1, " TEXT(CONSUMER_THREADS) ";" ::: "memory"); }

// Each thread of a reduction does its part, and waits for the others. They are the consumers, or else the packers.
#define ALL_REDUCERS(reduction, thread, part)                                                                       \
    do {                                                                                                            \
        const bool consumers = reduction.threads == CONSUMER_THREADS;                                               \
        uint thread = this_thread() -   (consumers ? 0 : CONSUMER_THREADS + 32 * FIRST_REFORMATTER);                \
        part;                                                                                                       \
        if (consumers) consumers_barrier();                                                                         \
        else asm volatile("bar.sync 3, %0;" ::"n"(32 * REFORMATTING_WARPS) : "memory");                             \
    } while (0)

// The consumers, who have stored a task, and their announcer.
INLINE void stored_barrier(void) { asm volatile("bar.sync 4, %0;" ::"n"(CONSUMER_THREADS + 32) : "memory"); }

// The first warpgroup, when it has begun its last step, and the others, which have let it go ahead.
INLINE void end_lead(void) { asm volatile("bar.arrive 6, %0;" ::"n"(CONSUMER_THREADS) : "memory"); }
INLINE void wait_for_lead(void) { asm volatile("bar.sync 6, %0;" ::"n"(CONSUMER_THREADS) : "memory"); }

// The producers wait for their own tensor maps, and for the consumers' mbarriers. The packers start without them.
#define SETUP_WARPS (PACKS ? FIRST_REFORMATTER : PRODUCER_THREADS / 32)
INLINE void wait_for_setup(void) { asm volatile("bar.sync 5, %0;" ::"n"(CONSUMER_THREADS + 32 * SETUP_WARPS) : "memory"); }

INLINE void finish_setup(void) {
    asm volatile("bar.arrive 5, %0;" ::"n"(CONSUMER_THREADS + 32 * SETUP_WARPS) : "memory");
    consumers_barrier();
}

// The packers and their announcer.
INLINE void packers_barrier(void) { asm volatile("bar.sync 2, %0;" ::"n"(32 * (1 + REFORMATTING_WARPS)) : "memory"); }

// Warpgroups trade registers: all start with an equal share, and each then asks for what its role needs.
#define start_with_registers(count) asm volatile("//entry .maxnreg " TEXT(count))
#define give_up_registers(kept) asm volatile("//sm90a setmaxnreg.dec.sync.aligned.u32 " TEXT(kept) ";")
#define claim_registers(count) asm volatile("//sm90a setmaxnreg.inc.sync.aligned.u32 " TEXT(count) ";")
