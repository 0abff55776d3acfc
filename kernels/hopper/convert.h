// The converting warps turn a raw stage of float32, as the TMA left it, into a stage that wgmma can read.
// The tensors then pass through global memory only once, which is all the time that a thin product takes.

#define CONVERTER_THREADS (32 * REFORMATTING_WARPS)
#define IN_FLIGHT 6

// The TMA brings each chunk as a box of its own, but wgmma needs a panel's chunks side by side within each quad.
// The threads then share out one box at a time, so that their addresses differ only by constants from box to box.
#define INTERLEAVES (OPERAND_LAYOUT == K_QUADS && CHUNKS > 1 && !SHARED_TAPS)
#define SPANS (INTERLEAVES ? PLANE_BOXES : 1)
#define SPAN_VECTORS (RAW_STAGE_BYTES / 16 / SPANS)
#define SPAN_TURNS CEIL_DIV(SPAN_VECTORS, CONVERTER_THREADS)

// Four floats: neighbours in the raw stage, or for K_QUADS one channel's in four terms.
INLINE float4 raw_vector(const __local uchar *raw, int span, uint vector) {
    raw += span * SPAN_VECTORS * 16;
    if (OPERAND_LAYOUT != K_QUADS) return ((const __local float4 *)raw)[vector];
    const __local float *first = (const __local float *)(raw + vector / 64 * QUAD_BYTES) + vector % 64;
    return (float4)(first[0], first[64], first[128], first[192]);
}

INLINE void store_vector(__local uchar *stage, int span, uint vector, float4 values) {
    if (INTERLEAVES && span >= OUT_BLOCKS) {
        int panel = (span - OUT_BLOCKS) / CHUNKS, chunk = (span - OUT_BLOCKS) % CHUNKS;
        ((__local float4 *)(stage + X_OFFSET + panel * PANEL_BYTES + chunk * QUAD_BYTES))[vector / 64 * CHUNKS * 64 + vector % 64] = values;
    } else if (OPERAND_LAYOUT == K_QUADS) {
        ((__local float4 *)stage + span * SPAN_VECTORS)[vector] = values;
    } else {
        float2 low = values.lo, high = values.hi;
        UNROLL for (int piece = 0; piece < PLANES; piece++)
            *(__local uint2 *)(stage + piece * PLANE_BYTES + swizzled(8 * vector, SWIZZLE_BYTES)) =
                (uint2)(take_piece(&low, piece == PLANES - 1), take_piece(&high, piece == PLANES - 1));
    }
}

INLINE bool has_vector(int turn, int thread) {
    int left = SPAN_VECTORS - turn % SPAN_TURNS * CONVERTER_THREADS;
    return turn < SPANS * SPAN_TURNS && (left >= CONVERTER_THREADS || thread < left);
}

INLINE uint vector_of(int turn, uint thread) { return turn % SPAN_TURNS * CONVERTER_THREADS + thread; }

INLINE void convert_stage(const __local uchar *raw, __local uchar *stage, uint thread) {
    UNROLL for (int first = 0; first < SPANS * SPAN_TURNS; first += IN_FLIGHT) {
        float4 values[IN_FLIGHT] = {0};
        UNROLL for (int i = 0; i < IN_FLIGHT; i++)
            if (has_vector(first + i, thread)) values[i] = raw_vector(raw, (first + i) / SPAN_TURNS, vector_of(first + i, thread));
        UNROLL for (int i = 0; i < IN_FLIGHT; i++)
            if (has_vector(first + i, thread)) store_vector(stage, (first + i) / SPAN_TURNS, vector_of(first + i, thread), values[i]);
    }
}
