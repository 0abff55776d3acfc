// Compiler attributes, loads and shuffles for the CPU kernels. VECTOR_WIDTH is 8 or 16 floats.
//
// No built-in function may take or return more than 256 bits. PoCL picks their library by the processor's features,
// but compiles for the nearest model that LLVM knows. On Zen 4 the two would pass such a vector in different registers.

#include "common/tensor.h"

// A compiler that does not know the processor by name targets an older one, with half the registers at half the
// width. The device's vector width comes from the processor's own feature bits, so every function asks for it.
#if VECTOR_WIDTH == 16 && defined(__x86_64__)
// Without avx512vl, KEEP_ORDER would confine the sums to half of the registers.
#define WIDE __attribute__((target("avx512f,avx512vl"), min_vector_width(512)))
// Left to itself, LLVM loads all of a term's factors first, and then has too few registers for the sums.
// This only reads, and only what fits any register: newer PoCL overrules `target`, and a wider operand would be cut.
#define KEEP_ORDER(sum) __asm__ volatile("" : : "v"((sum).s0123) : "memory")
#else
#define WIDE
#define KEEP_ORDER(sum)
#endif

// Stops LLVM from folding an index into every pointer that it is added to, for which there are too few registers.
#ifdef __x86_64__
#define KEEP_APART(index) __asm__("" : "+r"(index))
#else
#define KEEP_APART(index)
#endif

#undef INLINE
#define INLINE WIDE static inline __attribute__((always_inline))
#define OUTLINE WIDE static __attribute__((noinline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("nounroll")
// For a count that is constant only after inlining, which is too late for the unroller.
#define EACH(i, count, most) UNROLL for (int i = 0; i < most; i++) if (i < count)

typedef float8 __attribute__((aligned(4))) Unaligned8;
typedef float16 __attribute__((aligned(4))) Unaligned16;

INLINE int ceil_div(int dividend, int divisor) { return (dividend + divisor - 1) / divisor; }

// Takes the lowest digit off a mixed-radix number, and returns where that block starts.
INLINE long take_block(long *number, long size, long block) {
    long blocks = (size + block - 1) / block, start = *number % blocks * block;
    *number /= blocks;
    return start;
}

INLINE float load1(__global const void *items, long at, int type) {
    if (type == float32_code) return load_float32(items, at);
    return type == float16_code ? load_float16(items, at) : load_bfloat16(items, at);
}

INLINE float8 load8(__global const void *items, long at, int type) {
    typedef ushort8 __attribute__((aligned(2))) Bits;
    if (type == float32_code) return *(__global const Unaligned8 *)((__global const float *)items + at);
    if (type == float16_code) return vload_half8(0, (__global const half *)items + at);
    return as_float8(convert_uint8(*(__global const Bits *)((__global const ushort *)items + at)) << 16);
}

INLINE float16 load16(__global const void *items, long at, int type) {
    return (float16)(load8(items, at, type), load8(items, at + 8, type));
}

// Any offset will do, since a prefetch cannot fault.
INLINE void prefetch_item(__global const void *items, long at, int type) {
#ifdef __x86_64__
    __builtin_prefetch((__global const char *)items + at * (type == float32_code ? 4 : 2), 0, 2);
#endif
}

INLINE void prefetch_to_l1(__local const void *scratch) {
#ifdef __x86_64__
    __builtin_prefetch((__global const char *)(ulong)scratch, 0, 3);
#endif
}

// Takes the same lanes from both halves of two vectors. Lanes 16 and up are the second one's.
#define SHUFFLE(first, second, a, b, c, d, e, f, g, h) \
    __builtin_shufflevector(first, second, a, b, c, d, e, f, g, h,     \
                            a + 8, b + 8, c + 8, d + 8, e + 8, f + 8, g + 8, h + 8)

// Transposes the low halves of eight vectors, and likewise their high halves. Each shuffle is one instruction on x86.
INLINE void transpose(float16 *v) {
    float16 t[8], u[8];
    UNROLL for (int i = 0; i < 8; i += 2) {
        t[i] = SHUFFLE(v[i], v[i + 1], 0, 16, 1, 17, 4, 20, 5, 21);
        t[i + 1] = SHUFFLE(v[i], v[i + 1], 2, 18, 3, 19, 6, 22, 7, 23);
    }
    UNROLL for (int i = 0; i < 8; i += 2) {
        int from = i / 4 * 4 + i / 2 % 2;
        u[i] = SHUFFLE(t[from], t[from + 2], 0, 1, 16, 17, 4, 5, 20, 21);
        u[i + 1] = SHUFFLE(t[from], t[from + 2], 2, 3, 18, 19, 6, 7, 22, 23);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        v[i] = SHUFFLE(u[i], u[i + 4], 0, 1, 2, 3, 16, 17, 18, 19);
        v[i + 4] = SHUFFLE(u[i], u[i + 4], 4, 5, 6, 7, 20, 21, 22, 23);
    }
}
