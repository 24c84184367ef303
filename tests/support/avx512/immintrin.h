// Stands in for the compiler's header, so that the AVX-512 paths run on any x86. It follows Intel's descriptions.

#pragma once

#define asm(...)

typedef int32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef int16_t Shorts __attribute__((vector_size(64)));
typedef int8_t SignedBytes __attribute__((vector_size(64)));
typedef uint8_t Bytes __attribute__((vector_size(64)));
#define EMULATED static __attribute__((noinline, unused))

EMULATED Floats _mm512_dpbf16_ps(Floats sum, __m512bh a, __m512bh b) {
  for (int i = 31; i >= 0; i--) sum[i / 2] += from_bits(uint32_t(a[i]) << 16) * from_bits(uint32_t(b[i]) << 16);
  return sum;
}

EMULATED __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  for (int i = 0; i < 64; i++) sum[i / 4] += ((Bytes)a)[i] * ((SignedBytes)b)[i];
  return sum;
}

EMULATED __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  Shorts pairs = {};
  for (int i = 0; i < 64; i += 2) {
    const int sum = ((Bytes)a)[i] * ((SignedBytes)b)[i] + ((Bytes)a)[i + 1] * ((SignedBytes)b)[i + 1];
    pairs[i / 2] = sum > 32767 ? 32767 : sum < -32768 ? -32768 : sum;
  }
  return (__m512i)pairs;
}

EMULATED __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  __m512i sum = {};
  for (int i = 0; i < 32; i++) sum[i / 2] += ((Shorts)a)[i] * ((Shorts)b)[i];
  return sum;
}
