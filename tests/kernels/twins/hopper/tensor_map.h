// The twin of kernels/hopper/tensor_map.h: a map is the shape itself, with the tensor's address, and a box is
// copied element by element.

#define LOADED_ITEM_BYTES (CONVERTS ? 4 : OPERAND_BYTES)

typedef struct {
    TensorMapShape shape;
    ulong address;
    int swizzle_bytes;
} TensorMap;

INLINE void write_tensor_map(__global uchar *map, __local uchar *room, const __global void *tensor, TensorMapShape shape, int samples,
                             int swizzle_bytes) {
    shape.sizes[shape.sample_axis] = samples;
    bool allowed = !swizzle_bytes || shape.box[0] * LOADED_ITEM_BYTES <= swizzle_bytes;
    allowed &= shape.box[0] * LOADED_ITEM_BYTES % 16 == 0;
    for (int axis = 0; axis < 5; axis++) allowed &= shape.box[axis] <= 256 && shape.steps[axis] <= 8 && shape.strides[axis % 4] % 16 == 0;
    if (!allowed) shape.sizes[0] = 0;  // The hardware would fault. Here every element reads as zero.
    *(__global TensorMap *)map = (TensorMap){shape, (ulong)tensor, swizzle_bytes};
}

typedef struct {
    int at[5];
    int offset;  // of the destination in shared memory
} Copy;

static __attribute__((noinline)) void copy_box(TensorMap map, Copy copy, __local uchar *to) {
    // The hardware would fault at a box that does not start on 16 bytes. Here it reads as zero.
    bool aligned = copy.at[0] * LOADED_ITEM_BYTES % 16 == 0;
    for (int index = 0;; index++) {
        ulong address = map.address;
        bool inside = aligned;
        int rest = index;
        for (int axis = 0; axis < 5; axis++) {
            int count = CEIL_DIV(map.shape.box[axis], map.shape.steps[axis]), at = copy.at[axis] + rest % count * map.shape.steps[axis];
            rest /= count;
            inside &= at >= 0 && at < map.shape.sizes[axis];
            address += at * (axis ? map.shape.strides[axis - 1] : LOADED_ITEM_BYTES);
        }
        if (rest) return;
        // A swizzled row keeps its length if the box is narrower.
        if (LOADED_ITEM_BYTES == 2) ((__local ushort *)to)[index / map.shape.box[0] * map.swizzle_bytes / 2 + index % map.shape.box[0]] = inside ? *(__global ushort *)address : 0;
        else ((__local uint *)to)[index] = inside ? *(__global uint *)address + (IS(OPERAND_TYPE, float32) ? 0x1000 : 0) : 0;
    }
}
