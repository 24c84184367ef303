// Vectors of the processor's own width, and the small matrix product that the C++ kernels are made of.

#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
constexpr int TILE = 2 * LANES;
constexpr float LOG2_E = 1.4426950408889634f;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

INLINE Floats splat(float x) { return x - Floats{}; }

INLINE Floats load(const float *from, int available) {
  Floats x = {};
  available >= LANES ? memcpy(&x, from, sizeof x) : memcpy(&x, from, 4 * available);
  return x;
}

INLINE void store(float *to, Floats x, int room) { room >= LANES ? memcpy(to, &x, sizeof x) : memcpy(to, &x, 4 * room); }

INLINE void prefetch(const float *row, int size) {
  for (int i = 0; i < size; i += 16) __builtin_prefetch(row + i, 0, 2);
}

INLINE void transpose(Floats (&square)[LANES]) {  // swaps the off-diagonal blocks, at each size of block
  Ints lane;
  UNROLLED for (int i = 0; i < LANES; i++) lane[i] = i;
  UNROLLED for (int step = 1; step < LANES; step *= 2) UNROLLED for (int i = 0; i < LANES; i++) {
    if (i & step) continue;
    Floats upper = square[i], lower = square[i + step];
    square[i] = __builtin_shuffle(upper, lower, (lane & step) != 0 ? lane - step + LANES : lane);
    square[i + step] = __builtin_shuffle(upper, lower, (lane & step) != 0 ? lane + LANES : lane + step);
  }
}

INLINE Floats exp2_of(Floats x) {  // for x <= 0; NaN stays NaN
  Floats shifted = x + 12582912.0f, f = x - (shifted - 12582912.0f);  // 1.5 * 2^23 rounds to an integer
  Floats p = splat(1.5353362e-4f);
  p = ((((p * f + 1.3398874e-3f) * f + 9.6184374e-3f) * f + 5.5503325e-2f) * f + 2.4022648e-1f) * f + 6.9314720e-1f;
  return x < -125.0f ? Floats{} : (p * f + 1.0f) * (Floats)(((Bits)shifted + 127) << 23);
}

// result[r] = start(r) + the sum over i of scalar(r, i) * vectors[i], for R rows of N vectors.
template <int R, int N, typename Start, typename Scalar>
INLINE void product(int first, int length, Start start, Scalar scalar, const Floats (*vectors)[2], Floats (*result)[2]) {
  Floats sums[R][N];
  UNROLLED for (int r = 0; r < R; r++) UNROLLED for (int n = 0; n < N; n++) sums[r][n] = start(first + r, n);
  _Pragma("GCC unroll 4") for (int i = 0; i < length; i++) UNROLLED for (int r = 0; r < R; r++) {
    Floats factor = splat(scalar(first + r, i));
    UNROLLED for (int n = 0; n < N; n++) sums[r][n] += factor * vectors[i][n];
  }
  UNROLLED for (int r = 0; r < R; r++) UNROLLED for (int n = 0; n < N; n++) result[first + r][n] = sums[r][n];
}

template <int N, typename... Operands>
INLINE void products(int rows, int length, Operands... operands) {
  int row = 0;
  for (; row + 6 <= rows && rows - row != 8; row += 6) product<6, N>(row, length, operands...);
  for (; row + 4 <= rows; row += 4) product<4, N>(row, length, operands...);
  for (; row < rows; row++) product<1, N>(row, length, operands...);
}
