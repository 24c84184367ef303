// One call of the attention kernel.
//
// Layout: q, k and v are [tokens, heads, size], with strides that count elements and a contiguous last axis. `out` and
// the gradients have the same axes and are contiguous, and `lse` and `delta` are [tokens, heads]. Query i sees the keys
// [lo[i], hi[i]), through `key_index` if there is one. `offsets` has each segment's first query, and then their end.

#pragma once

#include "elements.h"

// attention/cpp.py fills this in, in this order. `run_stages` replaces the first fields on each call.
struct Call {
  const char *q;
  char *out, *k, *v;
  const int32_t *lo, *hi, *offsets, *key_index;
  int64_t segments, k_stride, k_head_stride, v_stride, v_head_stride;
  // A decode step first copies query i's new key and value, which are contiguous, into row `new_rows[i]` of k and v.
  const int64_t *new_rows;
  const char *new_k, *new_v;
  float *lse;
  const void *bias;  // It holds floats, or with `bias_is_mask` a byte for each pair, which is zero to hide it.
  const int64_t *q_places, *k_places, *seed;
  const float *d_out, *delta;
  float *d_q, *d_k, *d_v;  // The rows of d_k and d_v are in the order that intervals count the keys.
  Type type;               // It is the type of q, k, v and out. The backward takes only FP32.
  int64_t heads, kv_heads, head_dim, value_dim, threads, q_stride, q_head_stride;
  int64_t bias_row_stride, bias_head_stride, bias_q_stride, bias_k_stride, bias_is_mask, drop_below;
  double scale, keep_scale;
};

extern "C" void forward(const Call *call);
