// One call of the attention kernel.

#pragma once

#include "elements.h"

// attention/cpp.py fills this in, in this order. Strides count elements.
struct Call {
  const char *q, *k, *v;
  char *out;
  float *lse;
  const int32_t *lo, *hi, *offsets, *key_index;
  const void *bias;  // floats; or with `bias_is_mask`, a byte for each pair, which is zero to hide it
  const int64_t *q_places, *k_places, *seed;
  const float *d_out, *delta;
  float *d_q, *d_k, *d_v;  // those of keys are in the order that intervals count them
  Type type;               // of q, k, v and out; the backward takes FP32
  int64_t segments, heads, kv_heads, head_dim, value_dim, threads;
  int64_t q_stride, q_head_stride, k_stride, k_head_stride, v_stride, v_head_stride;
  int64_t bias_row_stride, bias_head_stride, bias_q_stride, bias_k_stride, bias_is_mask, drop_below;
  double scale, keep_scale;
};

extern "C" void forward(const Call *call);
