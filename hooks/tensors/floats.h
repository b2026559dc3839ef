/* What the compiled passes over tensors share. */
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_PROCESSOR __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif

static inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float from_half(uint32_t half) {
    uint32_t size = half & 0x7fff, rebias = size >= 0x7c00 ? 224 << 23 : 112 << 23;
    float value = size < 0x400 ? (int)size * 0x1p-24f : from_bits((size << 13) + rebias);
    return half & 0x8000 ? -value : value;
}
