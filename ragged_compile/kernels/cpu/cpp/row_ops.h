// The instructions other than products. A run of them takes one row at a time, so what lies between them stays in
// the first-level cache, much as if they had been fused.
//
// Layout: an instruction works on one group of one row at a time, which is `width` contiguous floats, or one float
// that they all share. Only COPY and TO_WORDS read other types and steps, and only they and QUANTIZE write other types.

#pragma once

#include <cmath>

#include "products.h"

INLINE Floats absolute(Floats x) { return (Floats)((Bits)x & 0x7fffffffu); }

// Returns half of erfc(|x| / sqrt(2)), by Abramowitz and Stegun's 7.1.26, whose error is below fp32's rounding of 1.
INLINE Floats normal_tail(Floats x) {
  Floats t = 1.0f / (1.0f + 0.23164189f * absolute(x));
  Floats series =
      t * (0.127414796f + t * (-0.142248368f + t * (0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f))));
  return series * exp2_of(x * x * (-0.5f * LOG2_E));
}

INLINE Floats gelu(Floats x) {
  Floats tail = normal_tail(x);
  return x * (x < 0 ? tail : 1.0f - tail);
}

// Near zero, these two take their series, as a difference from 1 would lose the digits.
INLINE Floats erf_of(Floats x) {
  Floats far = 1.0f - 2.0f * normal_tail(x * 1.41421356f);
  Floats s = x * x;
  Floats near = x * (1.12837917f + s * (-0.37612639f + s * (0.11283792f + s * (-0.02686617f + s * 0.00522398f))));
  return s < 0.125f ? near : x < 0 ? -far : far;
}

INLINE Floats tanh_of(Floats x) {
  Floats e = exp2_of(absolute(x) * (-2 * LOG2_E));
  Floats far = (1.0f - e) / (1.0f + e);
  Floats s = x * x;
  Floats near = x * (1.0f + s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835)))));
  return s < 0.0625f ? near : x < 0 ? -far : far;
}

INLINE Floats sigmoid(Floats x) {
  Floats e = exp2_of(absolute(x) * -LOG2_E);
  return (x < 0 ? e : 1.0f) / (1.0f + e);
}

struct Row {
  const float *values;
  int64_t step;  // It is 1, or 0 for one value that all share.
};

template <typename Function>
INLINE void each(float *out, const float *a, int64_t width, Function function) {
  SIMD for (int64_t i = 0; i < width; i++) out[i] = function(a[i]);
}

template <typename Function>
INLINE void each_vector(float *out, const float *a, int64_t width, Function function) {
  int64_t i = 0;
  for (; i + 4 * LANES <= width; i += 4 * LANES) {  // Four overlap, as each is one long chain of latencies.
    Floats results[4];
    UNROLLED for (int n = 0; n < 4; n++) results[n] = function(load(a + i + n * LANES));
    UNROLLED for (int n = 0; n < 4; n++) store(out + i + n * LANES, results[n]);
  }
  for (; i < width; i += LANES) store(out + i, function(load(a + i, width - i)), width - i);
}

template <typename Function>
INLINE void each_pair(float *out, Row a, Row b, int64_t width, Function function) {
  const float x = *a.values;
  const float y = *b.values;
  if (width == 1)
    *out = function(x, y);
  else if (!b.step)
    each(out, a.values, width, [=](float value) { return function(value, y); });
  else if (!a.step)
    each(out, b.values, width, [=](float value) { return function(x, value); });
  else
    SIMD for (int64_t i = 0; i < width; i++) out[i] = function(a.values[i], b.values[i]);
}

template <typename Term, typename Combine>
INLINE float reduce(const float *a, int64_t width, float result, Term term, Combine combine) {
  Floats partial[4] = {splat(result), splat(result), splat(result), splat(result)};
  int64_t i = 0;
  for (; i + 4 * LANES <= width; i += 4 * LANES)
    UNROLLED for (int n = 0; n < 4; n++) partial[n] = combine(partial[n], term(load(a + i + n * LANES)));
  Floats all = combine(combine(partial[0], partial[1]), combine(partial[2], partial[3]));
  for (; i + LANES <= width; i += LANES) all = combine(all, term(load(a + i)));
  UNROLLED for (int bit = 0; bit < LANE_BITS; bit++) {
    Floats other = all;
    swap_blocks(all, other, 1 << bit);
    all = combine(all, other);
  }
  for (result = all[0]; i < width; i++) result = combine(result, term(a[i]));
  return result;
}

constexpr auto SAME = [](auto x) { return x; };
constexpr auto PLUS = [](auto x, auto y) { return x + y; };
constexpr auto LARGER = [](auto x, auto y) { return x > y ? x : y; };  // If either is NaN, these two give y.
constexpr auto SMALLER = [](auto x, auto y) { return x < y ? x : y; };

// Returns the largest or smallest value. A plain comparison is fast but loses NaN, so a sum of squares looks for that.
template <typename Pick>
INLINE float extreme(const float *a, int64_t width, float start, Pick pick) {
  const float squares = reduce(
      a, width, 0, [](auto x) { return x * x; }, PLUS);
  return squares != squares ? squares : reduce(a, width, start, SAME, pick);
}

INLINE void normalize(float *out, const float *a, int64_t width, float epsilon) {
  const float mean = reduce(a, width, 0, SAME, PLUS) / width;
  const float variance = reduce(
                             a, width, 0, [=](auto x) { return (x - mean) * (x - mean); }, PLUS) /
                         width;
  each(out, a, width, [=, scale = 1 / sqrtf(variance + epsilon)](float x) { return (x - mean) * scale; });
}

INLINE void run_group(const Instruction &what, Table table, int64_t row, int64_t group) {
  const auto operand = [&](const Operand &x) { return Row{(const float *)address(x, table, row, group), x.step}; };
  float *out = (float *)address(what.out, table, row, group);
  const Row a = operand(what.a);
  int64_t width = what.width;
  switch (what.op) {
    case TO_WORDS:
      return with_product(what, table, false, [&](auto product) {
        product.to_words(what.a.type, a.values, (typename decltype(product)::Element *)out, width, a.step);
      });
    case COPY:
      if (what.out.type == BF16) return convert_from(what.a.type, a.values, (Half *)out, width, a.step);
      if (what.out.type == INT8) return convert_from(what.a.type, a.values, (int8_t *)out, width, a.step);
      convert_from(what.a.type, a.values, out, width, a.step);
      break;
    case ADD:
      each_pair(out, a, operand(what.b), width, PLUS);
      break;
    case SUBTRACT:
      each_pair(out, a, operand(what.b), width, [](float x, float y) { return x - y; });
      break;
    case MULTIPLY:
      each_pair(out, a, operand(what.b), width, [](float x, float y) { return x * y; });
      break;
    case DIVIDE:
      each_pair(out, a, operand(what.b), width, [](float x, float y) { return x / y; });
      break;
    case MAXIMUM:
      each_pair(out, a, operand(what.b), width, [](float x, float y) { return ((x > y) | (x != x)) ? x : y; });
      break;
    case MINIMUM:
      each_pair(out, a, operand(what.b), width, [](float x, float y) { return ((x < y) | (x != x)) ? x : y; });
      break;
    case MULTIPLY_ADD: {
      const float *b = operand(what.b).values;
      const float *c = operand(what.c).values;
      SIMD for (int64_t i = 0; i < width; i++) out[i] = a.values[i] * b[i] + c[i];
      break;
    }
    case CLAMP:
      each_vector(out, a.values, width,
                  [low = splat(*operand(what.b).values), high = splat(*operand(what.c).values)](Floats x) {
                    return SMALLER(high, LARGER(low, x));
                  });
      break;
    case RESCALE: {
      const float scale = *operand(what.b).values;
      const float *c = operand(what.c).values;
      const float *d = operand(what.d).values;
      SIMD for (int64_t i = 0; i < width; i++) out[i] = a.values[i] * scale * c[i] + d[i];
      break;
    }
    case QUANTIZE: {
      const float scale = *operand(what.b).values;
      const float low = *operand(what.c).values;
      const float high = *operand(what.d).values;
      auto *words = (Int8Multiplier::Element *)out;
      SIMD for (int64_t i = 0; i < width; i++) {
        const float x = a.values[i] * scale;
        words[i] = int32_t(nearbyintf(SMALLER(high, LARGER(low, x == x ? x : 0))));  // torch casts a NaN to 0.
      }
      return Product<Int8Multiplier>::end_words(words, width);
    }
    case ABSOLUTE:
      each(out, a.values, width, [](float x) { return fabsf(x); });
      break;
    case SQUARE_ROOT:
      each(out, a.values, width, [](float x) { return sqrtf(x); });
      break;
    case ROUND:
      each(out, a.values, width, [](float x) { return nearbyintf(x); });
      break;
    case TANH:
      each_vector(out, a.values, width, tanh_of);
      break;
    case SIGMOID:
      each_vector(out, a.values, width, sigmoid);
      break;
    case ERF:
      each_vector(out, a.values, width, erf_of);
      break;
    case GELU:
      each_vector(out, a.values, width, gelu);
      break;
    case SUM:
      *out = reduce(a.values, width, 0, SAME, PLUS);
      width = 1;
      break;
    case LARGEST:
      *out = extreme(a.values, width, -INFINITY, LARGER);
      width = 1;
      break;
    case SMALLEST:
      *out = extreme(a.values, width, INFINITY, SMALLER);
      width = 1;
      break;
    case NORMALIZE:
      normalize(out, a.values, width, *operand(what.b).values);
      break;
    case PRODUCT:
      __builtin_unreachable();
  }
  if (what.precision == BF16) round_to_bf16(out, width);
}

static void run_row(const Instruction *first, const Instruction *end, Table table, int64_t row) {
  for (const Instruction *what = first; what < end; what++)
    for (int64_t group = 0; group < what->groups; group++) run_group(*what, table, row, group);
}
