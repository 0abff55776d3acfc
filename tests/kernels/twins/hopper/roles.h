// The twin of kernels/hopper/roles.h. In a reduction, one thread plays all of a work-group's.

#define ALL_REDUCERS(reduction, thread, part) for (uint thread = 0; thread < reduction.threads; thread++) part
#define stored_barrier()
#define packers_barrier()
#define end_lead()
#define wait_for_lead()
#define first_promotion(warpgroup) PROMOTION_STEPS
