// How the weights divide into tiles, and the sum into steps.
//
// A chunk is 64 input channels of one tap, and a panel is CHUNKS of them. Each warpgroup multiplies 64 output
// channels by one panel, and a tile is OUT_BLOCKS by PANELS warpgroups. With SHARED_TAPS, a panel's chunks are
// neighbouring taps along the width, and read one box of activations from different rows.
// A step covers a box of BOX_SAMPLES by BOX_WIDTH by BOX_HEIGHT terms, which local memory holds in that order.

#define TAPS (KERNEL_DEPTH * KERNEL_HEIGHT * KERNEL_WIDTH)
#define IN_BLOCKS CEIL_DIV(IN_CHANNELS, 64)
#define TAP_RUNS CEIL_DIV(KERNEL_WIDTH, CHUNKS)
#if SHARED_TAPS
#define PANEL_COUNT (KERNEL_DEPTH * KERNEL_HEIGHT * TAP_RUNS * IN_BLOCKS)
#define BOXES_PER_PANEL 1
#else
#define PANEL_COUNT CEIL_DIV(TAPS * IN_BLOCKS, CHUNKS)
#define BOXES_PER_PANEL CHUNKS
#endif
#define TILE_ROWS CEIL_DIV(OUT_CHANNELS, 64 * OUT_BLOCKS)
#define TILE_COLUMNS CEIL_DIV(PANEL_COUNT, PANELS)
#define TILES (GROUPS * TILE_ROWS * TILE_COLUMNS)

// A stage holds the gradients' boxes and then the activations', with each float32 value in two 16-bit pieces.
#define ROW_BYTES 128
#define DY_BOXES (OUT_BLOCKS * DY_PIECES)
#define X_BOXES (PANELS * X_PIECES * BOXES_PER_PANEL)
#define DY_BOX_BYTES (DY_BOX_ROWS * ROW_BYTES)
#define X_BOX_BYTES (CEIL_DIV(X_BOX_ROWS, 8) * 8 * ROW_BYTES)
#define STAGE_BYTES (DY_BOXES * DY_BOX_BYTES + X_BOXES * X_BOX_BYTES)
#define LOADED_BYTES (DY_BOXES * DY_BOX_BYTES + X_BOXES * X_BOX_ROWS * ROW_BYTES)

// What depends on the size of the batch.
typedef struct {
    uint samples, steps, splits;
    uint stored_samples, rounds;  // for the packers; the loader may count each pixel as a sample
} Work;

// One work-group's task: a split of the steps, for one tile. The splits take the steps in turn, so that all
// of them move through the batch together, behind the packers.
typedef struct {
    int group, row, column;
    uint split, steps;
} Task;

// Tasks that run side by side take the same steps and, as far as possible, the same channels, for the cache's sake.
// Where writing the weights takes longest, they take neighbouring weights instead.
INLINE Task task_at(uint index, uint steps, uint splits) {
    uint tile = index % (TILE_ROWS * TILE_COLUMNS), split = index / TILES;
    bool rows_first = !BOUND_BY_WEIGHTS && TILE_ROWS * OUT_BLOCKS <= TILE_COLUMNS * PANELS * CHUNKS;
    return (Task){
        .group = index % TILES / (TILE_ROWS * TILE_COLUMNS),
        .row = rows_first ? tile % TILE_ROWS : tile / TILE_COLUMNS,
        .column = rows_first ? tile / TILE_ROWS : tile % TILE_COLUMNS,
        .split = split,
        .steps = CEIL_DIV(steps - split, splits),
    };
}

// A chunk past the last has a tap outside the kernel.
typedef struct {
    int channel, depth, height, width;
} Chunk;

INLINE Chunk chunk_at(uint panel, uint chunk) {
    uint unit = SHARED_TAPS ? panel : panel * CHUNKS + chunk, taps = unit / IN_BLOCKS;
    uint widths = SHARED_TAPS ? TAP_RUNS : KERNEL_WIDTH;
    return (Chunk){
        .channel = unit % IN_BLOCKS * 64,
        .depth = taps / widths / KERNEL_HEIGHT,
        .height = taps / widths % KERNEL_HEIGHT,
        .width = SHARED_TAPS ? taps % widths * CHUNKS + chunk : taps % widths,
    };
}

INLINE float2 unpack_bfloat16(uint bits) { return (float2)(as_float(bits << 16), as_float(bits & 0xFFFF0000u)); }

// The row of an activations' box that the first tap pairs with this row of the gradients'.
INLINE int x_row(int dy_row) {
    if (!SHARED_TAPS) return dy_row;
    int line = dy_row / (BOX_SAMPLES * BOX_WIDTH), pixel = dy_row / BOX_SAMPLES % BOX_WIDTH;
    return line * (X_BOX_ROWS / BOX_HEIGHT) + pixel * STRIDE_WIDTH * BOX_SAMPLES + dy_row % BOX_SAMPLES;
}
