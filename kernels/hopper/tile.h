// How the GEMM is tiled. M is the output channels, N the taps and input channels, and K the terms of the sum.
//
// A chunk is 64 input channels of one tap, and a panel is CHUNKS of them. Each warpgroup multiplies 64 output
// channels by one panel, and a tile is OUT_BLOCKS by PANELS warpgroups. With SHARED_TAPS, a panel's chunks are
// neighbouring taps along the width, which read one TMA box of activations at different offsets.
// One step along K covers STEP_SAMPLES by STEP_WIDTH by STEP_HEIGHT terms, in that order from the innermost.
//
// A pipeline stage has a plane for each piece of the values. A plane holds the boxes of dy, and then those of x.
// operands.py explains the values of OPERAND_LAYOUT.

#define TAPS (KERNEL_DEPTH * KERNEL_HEIGHT * KERNEL_WIDTH)
#define IN_BLOCKS CEIL_DIV(IN_CHANNELS, 64)
#define TILES (GROUPS * TILE_ROWS * TILE_COLUMNS)
#define OUTER_TAPS 1             // see store.h
#define BIAS_TURNS TILE_COLUMNS  // see bias.h
#define STEP_TERMS (STEP_SAMPLES * STEP_WIDTH * STEP_HEIGHT)

#define OPERAND_BYTES (IS(OPERAND_TYPE, float32) ? 4 : 2)
#define TERM_BYTES (64 * OPERAND_BYTES)  // of 64 channels
#define QUAD_BYTES (4 * TERM_BYTES)
#define DY_BOX_BYTES (STEP_TERMS * TERM_BYTES)
#define X_OFFSET (OUT_BLOCKS * DY_BOX_BYTES)
#define PLANE_BYTES (X_OFFSET + PANELS * PANEL_BYTES)
#define PLANES (X_PIECES > DY_PIECES ? X_PIECES : DY_PIECES)
#define PLANE_BOXES (OUT_BLOCKS + PANELS * PANEL_BOXES)
#define BOXES (PLANE_BOXES * (CONVERTS ? 1 : PLANES))

#define PACKS (PACKS_X || PACKS_DY)
// A packed copy holds quads already. Converters get single samples from the TMA.
#define PACKS_QUADS (PACKS && OPERAND_LAYOUT == K_QUADS)

// A chunk past the last has a tap outside the kernel.
typedef struct {
    int channel, depth, height, width;
} Chunk;

INLINE Chunk chunk_at(uint panel, uint chunk) {
    const uint row_panels = CEIL_DIV(KERNEL_WIDTH, CHUNKS);
    uint unit = SHARED_TAPS ? panel / row_panels : panel * CHUNKS + chunk, taps = unit / IN_BLOCKS;
    uint rows = SHARED_TAPS ? taps : taps / KERNEL_WIDTH;
    return (Chunk){
        .channel = unit % IN_BLOCKS * 64,
        .depth = rows / KERNEL_HEIGHT,
        .height = rows % KERNEL_HEIGHT,
        .width = SHARED_TAPS ? panel % row_panels * CHUNKS + chunk : taps % KERNEL_WIDTH,
    };
}

// Where in a panel its first chunk has this term of the step, in units of TERM_BYTES.
INLINE int x_position(int term) {
    if (!SHARED_TAPS) return OPERAND_LAYOUT == K_QUADS ? term * CHUNKS : term;
    int line = term / (STEP_SAMPLES * STEP_WIDTH), pixel = term / STEP_SAMPLES % STEP_WIDTH;
    return (line * X_BOX_WIDTH + pixel * STRIDE_WIDTH) * STEP_SAMPLES + term % STEP_SAMPLES;
}
