// Tensor maps, which describe a tensor to the TMA. Each work-group writes its own as the kernel starts, in half a
// microsecond. The host could write them only with a CUDA context, and a launch for each would cost 2 us.

#define SET(field, arguments) "//sm90a tensormap.replace.tile." field " [%0], " arguments ";"
#define SET_CODE(field, code) asm volatile(SET(field ".shared::cta.b1024.b32", #code) ::"r"(draft) : "memory")
#define SET_STRIDE(axis) asm volatile(SET("global_stride.shared::cta.b1024.b64", #axis ", %1") ::"r"(draft), "l"(shape.strides[axis]) : "memory")
#define SET_EXTENT(field, axis, value) asm volatile(SET(field ".shared::cta.b1024.b32", #axis ", %1") ::"r"(draft), "r"(value) : "memory")
#define SET_AXIS(axis)                                                                        \
    SET_EXTENT("global_dim", axis, axis == shape.sample_axis ? samples : shape.sizes[axis]); \
    SET_EXTENT("box_dim", axis, shape.box[axis]);                                            \
    SET_EXTENT("element_stride", axis, shape.steps[axis])

// For a whole warp, which drafts the map in shared memory. After a barrier, the rest of the work-group may use it.
INLINE void write_tensor_map(__global uchar *map, __local uchar *room, const __global void *tensor, const TensorMapShape shape, int samples,
                             const int swizzle_bytes) {
    uint draft = shared_address(room);
    if (get_local_id(0) % 32 == 0) {
        UNROLL for (int i = 0; i < TENSOR_MAP_BYTES / 16; i++) ((__local uint4 *)room)[i] = 0;
        asm volatile(SET("global_address.shared::cta.b1024.b64", "%1") ::"r"(draft), "l"((ulong)tensor) : "memory");
        SET_CODE("rank", 4);  // one less than the number of axes
        SET_AXIS(0); SET_AXIS(1); SET_AXIS(2); SET_AXIS(3); SET_AXIS(4);
        SET_STRIDE(0); SET_STRIDE(1); SET_STRIDE(2); SET_STRIDE(3);
        if (IS(OPERAND_TYPE, float32)) SET_CODE("elemtype", 11);  // float32, rounded to TF32 on the way
        else if (CONVERTS) SET_CODE("elemtype", 2);               // 32 plain bits
        else SET_CODE("elemtype", 1);                             // 16 plain bits
        if (swizzle_bytes == 0) SET_CODE("swizzle_mode", 0);
        if (swizzle_bytes == 32) SET_CODE("swizzle_mode", 1);
        if (swizzle_bytes == 128) SET_CODE("swizzle_mode", 3);
        SET_CODE("interleave_layout", 0);
        SET_CODE("fill_mode", 0);  // zeros outside the tensor
    }
    warp_barrier();
    asm volatile("//sm90a tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
                 ::"l"((ulong)map), "r"(draft) : "memory");
    // A prefetch of the map after this costs 1 to 2 us.
    asm volatile("//sm90a fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"((ulong)map) : "memory");
}
