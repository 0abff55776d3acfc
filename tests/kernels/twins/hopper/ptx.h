// The twin of kernels/hopper/ptx.h in plain OpenCL C. Each thread works out its own sums, from unswizzled rows.

// PoCL's compile time grows steeply with the number of barriers.
#define UNROLL _Pragma("nounroll")

#define NO_UNROLL UNROLL

#define this_thread() get_local_id(0)
#define warp_uniform(value) (value)
#define warp_barrier() barrier(CLK_LOCAL_MEM_FENCE)
#define fence_for_wgmma()
#define wgmma_fence()
#define wgmma_commit()
#define wgmma_wait(pending)
#define pin(accumulators, count)
#define swizzled(offset, row_bytes) (offset)

typedef struct {
    const __local uchar *start;
    int leading, stride;
} Descriptor;

INLINE Descriptor descriptor(const __local uchar *start, int leading, int stride, int swizzle_bytes) { return (Descriptor){start, leading, stride}; }
INLINE Descriptor moved(Descriptor operand, int bytes) { return (Descriptor){operand.start + bytes, operand.leading, operand.stride}; }

INLINE float operand_value(const __local uchar *at) {
    if (IS(OPERAND_TYPE, float32)) return as_float(*(const __local uint *)at & 0xFFFFE000u);
    if (IS(OPERAND_TYPE, float16)) return vload_half(0, (const __local half *)at);
    return as_float((uint)*(const __local ushort *)at << 16);
}

INLINE float element(Descriptor it, int channel, int term) {
    if (OPERAND_LAYOUT == MN_MAJOR)
        return operand_value(it.start + channel / 64 * it.leading + term / 8 * it.stride + term % 8 * 128 + channel % 64 * 2);
    int within = OPERAND_LAYOUT == K_MAJOR ? channel % 8 * it.stride / 8 + term * OPERAND_BYTES
                                           : term / 4 * it.leading + channel % 8 * 16 + term % 4 * 4;
    return operand_value(it.start + channel / 8 * it.stride + within);
}

static __attribute__((noinline)) void multiply(int thread, int columns, float *sums, Descriptor a, Descriptor b) {
    for (int i = 0; i < columns / 2; i++) {
        int row = thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + thread % 4 * 2 + i % 2;
        if (row >= OUT_CHANNELS || column % 64 >= max(IN_CHANNELS, 8)) continue;  // never stored
        float sum = 0;
        for (int term = 0; term < 32 / OPERAND_BYTES; term++) sum += element(a, row, term) * element(b, column, term);
        sums[i] += sum;
    }
}
#define wgmma_panel(sums, a, b) multiply(get_local_id(0) % 128, MMA_COLUMNS, sums, a, b)
#define wgmma_last_panel(sums, a, b) multiply(get_local_id(0) % 128, LAST_COLUMNS, sums, a, b)
#define wgmma_8(sums, a, b) multiply(get_local_id(0) % 128, 8, sums, a, b)

// The threads trade their registers through the slabs, which are free until a task is stored.
static __attribute__((noinline)) void multiply_registers(int thread, float *sums, const __local uint *quad, Descriptor b) {
    for (int i = 0; i < MMA_COLUMNS / 2; i++) {
        int column = i / 4 * 8 + thread % 4 * 2 + i % 2;
        if (column >= OUT_CHANNELS) continue;  // never stored
        float sum = 0;
        for (int term = 0; term < 16; term++) {
            const __local uint *pair = quad + term % 8 / 2 * 4 + term / 8 * 2 + i / 2 % 2;
            sum += operand_value((const __local uchar *)pair + term % 2 * 2) * element(b, column, term);
        }
        sums[i] += sum;
    }
}
#define wgmma_from_registers(sums, a, b)                                                          \
    do {                                                                                          \
        __local uint *quad = (__local uint *)(shared + SLABS_OFFSET) + get_local_id(0) / 4 * 16;  \
        vstore4(vload4(0, a), get_local_id(0) % 4, quad);                                         \
        barrier(CLK_LOCAL_MEM_FENCE);                                                             \
        multiply_registers(get_local_id(0), sums, quad, b);                                       \
        barrier(CLK_LOCAL_MEM_FENCE);                                                             \
    } while (0)

INLINE uint load_pair(const __local ushort *low, const __local ushort *high) { return upsample(*high, *low); }

INLINE uint round_bfloat16(float value) {
    uint bits = as_uint(value);
    return isnan(value) ? 0x7FFFu : (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16;
}

INLINE uint pack_bfloat16(float low, float high) { return round_bfloat16(low) | round_bfloat16(high) << 16; }

INLINE float finite_bfloat16(float value) { return isnan(value) ? value : clamp(value, -0x1.FEp127f, 0x1.FEp127f); }
INLINE uint pack_finite_bfloat16(float low, float high) { return pack_bfloat16(finite_bfloat16(low), finite_bfloat16(high)); }

INLINE float widen_float16(ushort bits) { return vload_half(0, (const half *)&bits); }

// The hardware would fault at a misaligned address. Here it reads as NaN.
INLINE void copy_async(__local void *to, const __global void *from, int vector_bytes, int bytes) {
    bool aligned = ((ulong)from | (ulong)to) % vector_bytes == 0;
    for (int i = 0; i < vector_bytes; i++) ((__local uchar *)to)[i] = i >= bytes ? 0 : aligned ? ((const __global uchar *)from)[i] : 0xFF;
}

// What is discarded reads as NaN.
INLINE void discard_line(const __global void *line) {
    for (int i = 0; i < 32; i++) ((__global float *)line)[i] = NAN;
}

// The hardware would fault at a misaligned address. Here it reads as NaN.
INLINE void load_if(uint *words, const __global uchar *at, int bytes, bool wanted) {
    for (int i = 0; 4 * i < bytes; i++)
        words[i] = !wanted ? 0 : (ulong)at % bytes ? ~0u : bytes == 2 ? *(const __global ushort *)at : ((const __global uint *)at)[i];
}
