// The types that tensors hold, and conversions between them.

#pragma once

#include <type_traits>

#include "vectors.h"

enum Type : int64_t { FP32, BF16, INT8 };  // as in native/instructions.py

typedef uint16_t Half;  // the bits of a bfloat16

INLINE int64_t size_of(Type type) { return type == FP32 ? 4 : type == INT8 ? 1 : 2; }

INLINE float from_bits(uint32_t bits) {
  float x;
  return memcpy(&x, &bits, sizeof x), x;
}

INLINE uint32_t bits_of(float x) {
  uint32_t bits;
  return memcpy(&bits, &x, sizeof x), bits;
}

INLINE uint32_t rounded_bits(float x) {  // to the nearest bfloat16, ties to even
  const uint32_t bits = bits_of(x);
  return (x != x ? 0x7fc00000u : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u;
}

template <typename To>
INLINE To cast(float x) {
  if constexpr (std::is_same_v<To, Half>) return rounded_bits(x) >> 16;
  else if constexpr (std::is_same_v<To, float>) return x;
  else return To(int8_t(int32_t(x)));
}

template <typename To>
INLINE To cast(Half x) {
  if constexpr (std::is_same_v<To, Half>) return x;
  else return cast<To>(from_bits(uint32_t(x) << 16));
}

template <typename To>
INLINE To cast(int8_t x) {
  if constexpr (std::is_same_v<To, Half>) return bits_of(x) >> 16;
  else return To(x);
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
