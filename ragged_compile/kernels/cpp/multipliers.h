// The processor's multiply-and-add for each type. Each works on 32-bit words, which hold one, two or four elements,
// so one product kernel serves them all. A word travels as a float, whatever its bits mean.

#pragma once

#include "elements.h"

#if defined(__AVX2__) || defined(__AVX512F__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

INLINE Floats splat_word(const void *word) { return (Floats)(*(const int32_t *)word + Ints{}); }

// Or GCC would load it again for each product, and the loads would set the pace.
INLINE Floats in_register(Floats x) {
#if defined(__AVX2__)
  asm("" : "+v"(x));
#endif
  return x;
}

struct Fp32Multiplier {
  using Element = float;
  using Sum = Floats;
  static constexpr bool SHIFTS_WEIGHTS = false;
  INLINE Sum add(Sum sum, Floats x, Floats weight) { return sum + x * weight; }
};

#if defined(__AVX512BF16__)
struct Bf16Multiplier {
  using Element = Half;
  using Sum = Floats;
  static constexpr bool SHIFTS_WEIGHTS = false;
  INLINE Sum add(Sum sum, Floats x, Floats weight) { return _mm512_dpbf16_ps(sum, (__m512bh)weight, (__m512bh)x); }
};
#else
using Bf16Multiplier = Fp32Multiplier;
#endif

// All of these are exact. AVX2's byte product isn't, as it saturates, so there the bytes are widened.
struct Int8Multiplier {
  using Sum = Ints;
#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
  using Element = int8_t;
  static constexpr bool SHIFTS_WEIGHTS = true;  // by 128, as VNNI takes one unsigned operand
#if defined(__AVX512VNNI__)
  INLINE Sum add(Sum sum, Floats x, Floats w) { return (Sum)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x); }
#else
  INLINE Sum add(Sum sum, Floats x, Floats w) { return (Sum)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x); }
#endif
#elif defined(__ARM_FEATURE_DOTPROD)
  using Element = int8_t;
  static constexpr bool SHIFTS_WEIGHTS = false;
  INLINE Sum add(Sum sum, Floats x, Floats w) { return (Sum)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x); }
#else
  using Element = int16_t;
  static constexpr bool SHIFTS_WEIGHTS = false;
  INLINE Sum add(Sum sum, Floats x, Floats w) {
#if defined(__AVX512BW__)
    return sum + (Sum)_mm512_madd_epi16((__m512i)x, (__m512i)w);
#elif defined(__AVX2__) && !defined(__AVX512F__)
    Sum pairs;  // left to itself, GCC multiplies ahead, and the sums no longer fit the registers
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(x), "x"(w));
    return sum;
#else
    const auto low = [](Floats words) { return (Ints)((Bits)words << 16) >> 16; };
    return sum + low(x) * low(w) + ((Ints)x >> 16) * ((Ints)w >> 16);
#endif
  }
#endif
};

template <typename Function>
INLINE auto with_multiplier(Type type, Function function) {
  return type == FP32 ? function(Fp32Multiplier{}) : type == BF16 ? function(Bf16Multiplier{}) : function(Int8Multiplier{});
}
