// Hopper's instructions under plain names. Tests put a twin in plain OpenCL C in this header's place.
// `//sm90a` hides an instruction until programs.py retargets the PTX; `//entry` moves a directive to the kernel's head.

#include "common/macros.h"

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define TEXT_OF(tokens) #tokens
#define TEXT(macro) TEXT_OF(macro)

INLINE uint shared_address(const __local void *pointer) { return (uint)(ulong)pointer; }

// The same value in every lane, in a way that lets the assembler keep what follows from it in uniform registers.
INLINE int warp_uniform(int value) {
    asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(value));
    return value;
}

// get_local_id(0), read anew. The compiler would otherwise hoist all that follows from it out of loops, and spill it.
INLINE uint this_thread(void) {
    uint thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

// Orders the shared memory accesses of one warp.
INLINE void warp_barrier(void) { asm volatile("bar.warp.sync -1;" ::: "memory"); }

// Lets wgmma and the TMA see ordinary stores to shared memory. It may come before or after the barrier between them.
INLINE void fence_for_wgmma(void) { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Where a byte of an operand lies once its rows are swizzled, as the TMA would do it.
INLINE uint swizzled(uint offset, const int row_bytes) { return offset ^ (offset >> 3 & row_bytes - 16); }

// A wgmma operand in shared memory. The two byte offsets have the names that PTX gives them:
//              leading                  stride
//   MN_MAJOR   to the next 64 channels  to the next eight terms
//   K_MAJOR    unused                   to the next eight channels
//   K_QUADS    to the next four terms   to the next eight channels
typedef ulong Descriptor;
INLINE Descriptor descriptor(const __local uchar *start, int leading, int stride, const int swizzle_bytes) {
    const uint swizzle_code = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : swizzle_bytes == 32 ? 3 : 0;
    return upsample(stride / 16 | swizzle_code << 30, (shared_address(start) & 0x3FFFF) / 16 | leading / 16 << 16);
}
INLINE Descriptor moved(Descriptor operand, int bytes) { return upsample((uint)(operand >> 32), (uint)operand + bytes / 16); }

#define FOUR(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define EIGHT(d, i) FOUR(d, i), FOUR(d, i + 4)
#define CHUNK(d, i) EIGHT(d, i), EIGHT(d, i + 8), EIGHT(d, i + 16), EIGHT(d, i + 24)
#define CHUNKS_1(d) CHUNK(d, 0)
#define CHUNKS_2(d) CHUNKS_1(d), CHUNK(d, 32)
#define CHUNKS_3(d) CHUNKS_2(d), CHUNK(d, 64)
#define CHUNKS_4(d) CHUNKS_3(d), CHUNK(d, 96)

#if IS(OPERAND_TYPE, float32)
#define WGMMA_KIND "k8.f32.tf32.tf32"
#define WGMMA_TRANSPOSES ""
#else
#if IS(OPERAND_TYPE, float16)
#define WGMMA_KIND "k16.f32.f16.f16"
#else
#define WGMMA_KIND "k16.f32.bf16.bf16"
#endif
#if OPERAND_LAYOUT == MN_MAJOR
#define WGMMA_TRANSPOSES ",1,1"
#else
#define WGMMA_TRANSPOSES ",0,0"
#endif
#endif

// Starts d[64 x columns] += a b over 32 bytes' worth of terms, for one warpgroup. With row = 16*warp + lane/4,
// d[4*j + {0, 1}] are (row, 8*j + 2*(lane%4) + {0, 1}), and d[4*j + {2, 3}] lie eight rows further down.
#define WGMMA(columns, names, a, b, registers)                                                                      \
    do {                                                                                                            \
        Descriptor left = (a), right = (b);                                                                         \
        asm volatile("//sm90a wgmma.mma_async.sync.aligned.m64n" TEXT(columns) WGMMA_KIND " {" names "},%0,%1,1,1,1" \
                     WGMMA_TRANSPOSES ";" : "+l"(left), "+l"(right), registers);                                    \
    } while (0)
#define wgmma_panel(d, a, b) WGMMA(MMA_COLUMNS, ACCUMULATOR_NAMES, a, b, JOIN(CHUNKS_, CHUNKS)(d))
#define wgmma_last_panel(d, a, b) WGMMA(LAST_COLUMNS, LAST_ACCUMULATOR_NAMES, a, b, JOIN(CHUNKS_, CHUNKS)(d))
#define wgmma_8(d, a, b) WGMMA(8, "%2,%3,%4,%5", a, b, FOUR(d, 0))

// The same with a 16-bit `a` in registers, and a K-major `b`. a[0] holds (row, 2*(lane%4) + {0, 1}); a[1] lies eight
// rows further down, and a[2] and a[3] eight terms further on.
#define wgmma_from_registers(d, a, b)                                                                                 \
    do {                                                                                                              \
        Descriptor right = (b);                                                                                       \
        asm volatile("//sm90a wgmma.mma_async.sync.aligned.m64n" TEXT(MMA_COLUMNS) WGMMA_KIND " {" ACCUMULATOR_NAMES   \
                     "},{%1,%2,%3,%4},%0,1,1,1,0;"                                                                    \
                     : "+l"(right), "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), JOIN(CHUNKS_, CHUNKS)(d));        \
    } while (0)

// Two 16-bit values from anywhere in shared memory, `low` in the low half.
INLINE uint load_pair(const __local ushort *low, const __local ushort *high) {
    uint pair;
    asm volatile("{ .reg .b32 low, high; ld.shared.u16 low, [%1]; ld.shared.u16 high, [%2]; prmt.b32 %0, low, high, 0x5410; }"
                 : "=r"(pair) : "r"(shared_address(low)), "r"(shared_address(high)) : "memory");
    return pair;
}

INLINE void wgmma_fence(void) { asm volatile("//sm90a wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit(void) { asm volatile("//sm90a wgmma.commit_group.sync.aligned;" ::: "memory"); }
#define wgmma_wait(pending) asm volatile("//sm90a wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory")

// Keeps the compiler from moving a use of the accumulators across a fence or a wait.
#define pin(accumulators, count) UNROLL for (int i = 0; i < (count); i++) asm volatile("" : "+f"((accumulators)[i])::"memory")

// Rounds two values to bfloat16, `low` into the low half.
INLINE uint pack_bfloat16(float low, float high) {
    uint bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// The same, but infinity and what would round to it become the largest finite value.
INLINE uint pack_finite_bfloat16(float low, float high) {
    uint bits;
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

INLINE float widen_float16(ushort bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Loads 2, 4, 8 or 16 bytes, or zeros if they are not wanted. A branch would keep the loads from overlapping.
#define LOAD_IF(what) "{ .reg .pred wanted; setp.ne.u32 wanted, %1, 0; @wanted ld.global." what ", [%0]; }"
#define AT "+l"(address), "+r"(flag)
#define WORD(i) "+r"(words[i])
INLINE void load_if(uint *words, const __global uchar *at, int bytes, bool wanted) {
    ulong address = (ulong)at;
    uint flag = wanted;
    UNROLL for (int i = 0; i < 4; i++)
        if (4 * i < bytes) words[i] = 0;
    if (bytes == 2) asm volatile(LOAD_IF("u16 %2") : AT, WORD(0));
    if (bytes == 4) asm volatile(LOAD_IF("u32 %2") : AT, WORD(0));
    if (bytes == 8) asm volatile(LOAD_IF("v2.u32 {%2, %3}") : AT, WORD(0), WORD(1));
    if (bytes == 16) asm volatile(LOAD_IF("v4.u32 {%2, %3, %4, %5}") : AT, WORD(0), WORD(1), WORD(2), WORD(3));
}

// Starts a copy of `bytes`, with zeros for the rest of a vector of 4, 8 or 16. Only the widest can pass by the L1.
#define COPY_ASYNC(cache, size)                                                     \
    asm volatile("cp.async." cache ".shared.global [%0], [%1], " #size ", %2;"      \
                 ::"r"(shared_address(to)), "l"((ulong)from), "r"(bytes) : "memory")
INLINE void copy_async(__local void *to, const __global void *from, const int vector_bytes, int bytes) {
    if (vector_bytes == 4) COPY_ASYNC("ca", 4);
    if (vector_bytes == 8) COPY_ASYNC("ca", 8);
    if (vector_bytes == 16) COPY_ASYNC("cg", 16);
}

INLINE void wait_for_copies(void) { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Drops 128 bytes from the L2 without writing them to memory. Their contents become undefined.
INLINE void discard_line(const __global void *line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"((ulong)line) : "memory"); }

INLINE void prefetch_to_l2(const __global uchar *start, uint bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((ulong)start), "r"(bytes) : "memory");
}

// Tells the caches that the values will not be read again.
INLINE void store_streaming(float4 values, __global float *at) {
    asm volatile("st.global.cs.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"((ulong)at), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
}
