// Vectors of the processor's own width, and the functions on them that the C++ kernels share.
//
// Layout: a vector is LANES values of 32 bits, seen as `Floats`, `Ints` or `Bits`. `load` and `store` need no
// alignment, and can stop short of a whole vector, in which case the lanes that aren't loaded are zero.

#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX512F__)
constexpr int LANES = 16;
constexpr int REGISTERS = 32;
#elif defined(__AVX__)
constexpr int LANES = 8;
constexpr int REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4;
constexpr int REGISTERS = 32;
#else
constexpr int LANES = 4;
constexpr int REGISTERS = 16;
#endif
constexpr int LANE_BITS = __builtin_ctz(LANES);
constexpr int LINE = 64;  // A cache line has this many bytes.
constexpr float LOG2_E = 1.4426950408889634f;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__)
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif
#define SIMD _Pragma("omp simd")

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t parts_of(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

INLINE Floats splat(float x) { return x - Floats{}; }

INLINE Floats load(const void *from, int64_t available = LANES) {
  Floats x;
  if (available >= LANES) {
    memcpy(&x, from, sizeof x);
    return x;
  }
  Floats part = {};
  memcpy(&part, from, 4 * available);
  return part;
}

INLINE void store(void *to, Floats x, int64_t room = LANES) {
  if (room >= LANES) return (void)memcpy(to, &x, sizeof x);
  Floats part = x;
  memcpy(to, &part, 4 * room);
}

INLINE void prefetch(const void *start, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += LINE) __builtin_prefetch((const char *)start + i, 0, 2);
}

// Swaps the blocks of `step` lanes that lie off the diagonal.
template <typename Vector>
INLINE void swap_blocks(Vector &upper, Vector &lower, int step) {
  const Vector a = upper;
  const Vector b = lower;
#if defined(__clang__)  // It lacks GCC's builtin, but turns this loop into the same shuffles.
  UNROLLED for (int i = 0; i < LANES; i++) {
    upper[i] = i & step ? b[i ^ step] : a[i];
    lower[i] = i & step ? b[i] : a[i ^ step];
  }
#else
  Ints lane;
  UNROLLED for (int i = 0; i < LANES; i++) lane[i] = i;
  upper = __builtin_shuffle(a, b, (lane & step) != 0 ? lane - step + LANES : lane);
  lower = __builtin_shuffle(a, b, (lane & step) != 0 ? lane + LANES : lane + step);
#endif
}

INLINE void transpose(Floats (&square)[LANES]) {
  UNROLLED for (int bit = 0; bit < LANE_BITS; bit++) {
    UNROLLED for (int i = 0; i < LANES; i++) {
      if (!(i >> bit & 1)) swap_blocks(square[i], square[i | 1 << bit], 1 << bit);
    }
  }
}

// Lane i of the result is the sum of vectors[i]'s lanes.
template <typename Vector>
INLINE Vector totals(Vector *vectors) {
  UNROLLED for (int bit = 0; bit < LANE_BITS; bit++) {
    UNROLLED for (int i = 0; i < LANES; i++) {
      if (i % (2 << bit) == 0) {
        swap_blocks(vectors[i], vectors[i | 1 << bit], 1 << bit);
        vectors[i] += vectors[i | 1 << bit];
      }
    }
  }
  return vectors[0];
}

// Returns 2^x, for x <= 0. NaN stays NaN.
INLINE Floats exp2_of(Floats x) {
  Floats shifted = x + 12582912.0f;  // Adding 1.5 * 2^23 rounds to an integer.
  Floats f = x - (shifted - 12582912.0f);
  Floats p = splat(1.5353362e-4f);
  p = ((((p * f + 1.3398874e-3f) * f + 9.6184374e-3f) * f + 5.5503325e-2f) * f + 2.4022648e-1f) * f + 6.9314720e-1f;
  return x < -125.0f ? Floats{} : (p * f + 1.0f) * (Floats)(((Bits)shifted + 127) << 23);
}
