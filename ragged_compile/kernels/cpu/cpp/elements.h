// The types that tensors hold, and conversions between them.
//
// Layout: an element is 4 bytes of fp32, 2 of bf16 (the upper half of an fp32), or 1 of int8. A conversion reads
// elements that are `step` apart, and writes them contiguously.

#pragma once

#include <type_traits>

#include "vectors.h"

enum Type : int64_t { FP32, BF16, INT8 };  // This is `TYPES` in cpu/instructions.py.

typedef uint16_t Half;  // It holds the bits of a bf16.

INLINE int64_t size_of(Type type) { return type == FP32 ? 4 : type == INT8 ? 1 : 2; }

INLINE float from_bits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

INLINE uint32_t bits_of(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof x);
  return bits;
}

// Rounds to the nearest bf16, with ties to even.
INLINE uint32_t rounded_bits(float x) {
  const uint32_t bits = bits_of(x);
  return (x != x ? 0x7fc00000u : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u;
}

template <typename To>
INLINE To cast(float x) {
  if constexpr (std::is_same_v<To, Half>) return rounded_bits(x) >> 16;
  if constexpr (std::is_same_v<To, float>) return x;
  return To(int8_t(int32_t(x)));
}

template <typename To>
INLINE To cast(Half x) {
  if constexpr (std::is_same_v<To, Half>) return x;
  return cast<To>(from_bits(uint32_t(x) << 16));
}

template <typename To>
INLINE To cast(int8_t x) {
  if constexpr (std::is_same_v<To, Half>) return bits_of(x) >> 16;
  return To(x);
}

template <typename From, typename To>
static void convert(const From *from, To *to, int64_t count, int64_t step = 1) {
  if (step != 1)
    for (int64_t i = 0; i < count; i++) to[i] = cast<To>(from[i * step]);
  else
    SIMD for (int64_t i = 0; i < count; i++) to[i] = cast<To>(from[i]);
}

template <typename To>
static void convert_from(Type type, const void *from, To *to, int64_t count, int64_t step = 1) {
  if (type == FP32) convert((const float *)from, to, count, step);
  if (type == BF16) convert((const Half *)from, to, count, step);
  if (type == INT8) convert((const int8_t *)from, to, count, step);
}

static inline void round_to_bf16(float *x, int64_t count) {
  SIMD for (int64_t i = 0; i < count; i++) x[i] = from_bits(rounded_bits(x[i]));
}
