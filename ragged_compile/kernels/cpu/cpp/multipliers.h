// The processor's multiply-and-add for each type. Each works on 32-bit words, so one product kernel serves them all.
//
// Layout: a word holds one fp32, two bf16 or four int8, and travels as a float, whatever its bits mean. In each lane,
// `add` adds the dot product of two words to a sum. Without bf16 instructions, bf16 is widened to one element a word.

#pragma once

#include "elements.h"

#if defined(__AVX2__) || defined(__AVX512F__)
#include <immintrin.h>
#endif

INLINE Floats splat_word(const void *word) { return (Floats)(*(const int32_t *)word + Ints{}); }

INLINE Ints byte_of(Floats words, int byte) { return (Ints)((Bits)words << (24 - 8 * byte)) >> 24; }

// Keeps `x` in a register. GCC would otherwise load it again for each product, and the loads would set the pace.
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
  static constexpr bool SATURATES = false;
  INLINE Sum add(Sum sum, Floats x, Floats weight) { return sum + x * weight; }
};

#if defined(__AVX512BF16__)
struct Bf16Multiplier {
  using Element = Half;
  using Sum = Floats;
  static constexpr bool SHIFTS_WEIGHTS = false;
  static constexpr bool SATURATES = false;
  INLINE Sum add(Sum sum, Floats x, Floats weight) { return _mm512_dpbf16_ps(sum, (__m512bh)weight, (__m512bh)x); }
};
#else
using Bf16Multiplier = Fp32Multiplier;
#endif

// x86 takes one operand unsigned, so there 128 is added to the weights (SHIFTS_WEIGHTS). Without VNNI it also saturates
// the sum of each two products (SATURATES), unless their x add up to at most 128. `Product::end_words` makes up for
// both, so every sum is exact.
struct Int8Multiplier {
  using Element = int8_t;
  using Sum = Ints;
#if defined(__AVX512VNNI__)
  static constexpr bool SHIFTS_WEIGHTS = true;
  static constexpr bool SATURATES = false;
  INLINE Sum add(Sum sum, Floats x, Floats w) { return (Sum)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x); }
#elif defined(__AVX512BW__)
  static constexpr bool SHIFTS_WEIGHTS = true;
  static constexpr bool SATURATES = true;
  INLINE Sum add(Sum sum, Floats x, Floats w) {
    return sum + (Sum)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)w, (__m512i)x), (__m512i)(0x10001 + Ints{}));
  }
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
  static constexpr bool SHIFTS_WEIGHTS = true;
  static constexpr bool SATURATES = false;
  INLINE Sum add(Sum sum, Floats x, Floats w) {
    return (Sum)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x);
  }
#elif defined(__AVX2__) && !defined(__AVX512F__)
  static constexpr bool SHIFTS_WEIGHTS = true;
  static constexpr bool SATURATES = true;
  INLINE Sum add(Sum sum, Floats x, Floats w) {
    static const Ints ONES = 0x10001 + Ints{};
    Sum pairs;  // This is in assembly because GCC would multiply ahead, and the sums would not fit the registers.
    asm("vpmaddubsw %2, %3, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+x"(sum), "=&x"(pairs)
        : "x"(x), "x"(w), "m"(ONES));
    return sum;
  }
#elif defined(__ARM_FEATURE_DOTPROD)
  static constexpr bool SHIFTS_WEIGHTS = false;
  static constexpr bool SATURATES = false;
  INLINE Sum add(Sum sum, Floats x, Floats w) {
    // GCC takes a core that it doesn't know for ARMv8.0 with extras, and there its own assembler refuses `sdot`. So the
    // instruction is given by its code, into which go the numbers of the registers that the compiler chose.
    asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
        ".set .Lv\\n, \\n\n.endr\n"
        ".inst 0x4e809400 + (.L%2 << 16) + (.L%1 << 5) + .L%0"
        : "+w"(sum)
        : "w"(w), "w"(x));
    return sum;
  }
#else
  static constexpr bool SHIFTS_WEIGHTS = false;
  static constexpr bool SATURATES = false;
  INLINE Sum add(Sum sum, Floats x, Floats w) {
    UNROLLED for (int byte = 0; byte < 4; byte++) sum += byte_of(x, byte) * byte_of(w, byte);
    return sum;
  }
#endif
};

template <typename Function>
INLINE auto with_multiplier(Type type, Function function) {
  return type == FP32   ? function(Fp32Multiplier{})
         : type == BF16 ? function(Bf16Multiplier{})
                        : function(Int8Multiplier{});
}
