// How windowed.cl tiles the GEMM. M is the taps of one input channel after another, N the output channels, and K the
// output pixels. Each warpgroup multiplies 64 taps by MMA_COLUMNS output channels, and a tile is OUT_BLOCKS of these.
// M and N have changed places since tile.h, so what the shared headers call outputs are taps here.
//
// A step along K is STEP_HEIGHT whole lines of one image, or a part of one line. Its stage holds LOADED_BYTES of dy
// and then the window: all of x that the tile's taps meet in that step, with its padding. window.py lays that out.

#define TILES (GROUPS * TILE_ROWS * TILE_COLUMNS)
#define TILE_TAPS (64 * OUT_BLOCKS)
#define PLANE_TAPS (KERNEL_HEIGHT * KERNEL_WIDTH)
#define STEP_TERMS (STEP_WIDTH * STEP_HEIGHT)

// One wgmma takes a slice of 16 pixels. Four slices make a block of dy with rows of 128 bytes, which loads best.
// Each slice that is left over is a narrow block.
#define SLICES CEIL_DIV(STEP_TERMS, 16)
#define WIDE_SLICES (SLICES / 4 * 4)
#define SLICE_BYTES (32 * MMA_COLUMNS)
#define ROW_BYTES(slice) ((slice) < WIDE_SLICES ? 128 : 32)

// What the shared headers can do besides.
#define PANELS 1
#define CONVERTS 0
#define PACKS 0
#define LOADER_WARPS 4
#define REFORMATTING_WARPS 0
#define BOUND_BY_WEIGHTS 0
#define STREAMS_INPUTS 0

typedef TaskShape BatchShape;

typedef struct {
    int channel, depth, height, width;
} Chunk;

INLINE Chunk chunk_at(uint column, uint chunk) { return (Chunk){column * MMA_COLUMNS + 64 * chunk, 0, 0, 0}; }

// A plane of the window is one input channel at one tap of the kernel's depth.
INLINE uint first_plane(uint row) { return row * TILE_TAPS / PLANE_TAPS; }
