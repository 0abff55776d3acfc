// The twin of kernels/hopper/tensor_map.h: a map is the shape itself, with the tensor's address.

#define LOADED_ITEM_BYTES (CONVERTS ? 4 : OPERAND_BYTES)

typedef struct {
    TensorMapShape shape;
    ulong address;
} TensorMap;

INLINE void write_tensor_map(__global uchar *map, __local uchar *room, const __global void *tensor, TensorMapShape shape, int samples) {
    shape.sizes[shape.sample_axis] = samples;
    bool allowed = CONVERTS || OPERAND_LAYOUT == K_QUADS || shape.box[0] * LOADED_ITEM_BYTES <= 128;
    allowed &= shape.box[0] * LOADED_ITEM_BYTES % 16 == 0;
    for (int axis = 0; axis < 5; axis++) allowed &= shape.box[axis] <= 256 && shape.steps[axis] <= 8 && shape.strides[axis % 4] % 16 == 0;
    if (!allowed) shape.sizes[0] = 0;  // The hardware would fault. Here every element reads as zero.
    *(__global TensorMap *)map = (TensorMap){shape, (ulong)tensor};
}
