// Flash attention over a plan's intervals in fp32 or bf16, and its backward in fp32. One call serves the whole batch.
//
// Layout: attention.h describes the tensors. In a tile, a vector's lanes are queries: `query` is [head_dim][TILE],
// `scores` is [BLOCK][TILE], and the output is [value_dim][TILE]. So softmax needs no reduction across lanes, any head
// size fits, and K and V are read where they lie, a word at a time. With no torch header, this builds in a moment.

#include "attention.h"

#include <cmath>

#include "multipliers.h"
#include "threads.h"

constexpr int TILE = 2 * LANES;  // A tile has up to this many queries.
constexpr int BLOCK = 96;        // It takes this many keys at a time.
constexpr int MAX_DIM = 256;
constexpr int QUERIES_PER_TASK = 128;
constexpr bool HAS_PAIRS = !std::is_same_v<Bf16Multiplier, Fp32Multiplier>;

// Computes result[r] = start(r) + the sum over i of word(r, i) * vectors[i], for R rows of N vectors.
template <int R, int N, typename Multiplier, typename Start, typename Word>
INLINE void product(int first, int length, Start start, Word word, const Floats (*vectors)[2], Floats (*result)[2]) {
  Floats sums[R][N];
  UNROLLED for (int r = 0; r < R; r++) { UNROLLED for (int n = 0; n < N; n++) sums[r][n] = start(first + r, n); }
  _Pragma("GCC unroll 4") for (int i = 0; i < length; i++) {
    UNROLLED for (int r = 0; r < R; r++) {
      const float bits = word(first + r, i);
      const Floats factor = splat_word(&bits);
      UNROLLED for (int n = 0; n < N; n++) sums[r][n] = Multiplier::add(sums[r][n], factor, vectors[i][n]);
    }
  }
  UNROLLED for (int r = 0; r < R; r++) { UNROLLED for (int n = 0; n < N; n++) result[first + r][n] = sums[r][n]; }
}

template <int N, typename Multiplier = Fp32Multiplier, typename... Operands>
INLINE void products(int rows, int length, Operands... operands) {
  int row = 0;
  for (; row + 6 <= rows && rows - row != 8; row += 6) product<6, N, Multiplier>(row, length, operands...);
  for (; row + 4 <= rows; row += 4) product<4, N, Multiplier>(row, length, operands...);
  for (; row < rows; row++) product<1, N, Multiplier>(row, length, operands...);
}

// Returns words of two bf16 each. Ties round up.
INLINE Floats paired(Floats low, Floats high) {
  const auto rounded = [](Floats x) { return x != x ? 0x7fc0 : ((Bits)x + 0x8000) >> 16; };
  return (Floats)(rounded(low) | rounded(high) << 16);
}

// Up to TILE pairs of a query and one of the heads that share a KV head, against one block of keys at a time.
template <int N>
struct Tile {
  const Call &call;
  int kv_head, count;
  int start = INT32_MAX;  // The keys that any query sees lie in [start, end).
  int end = 0;
  int latest_start = 0;  // Every query sees those in [latest_start, earliest_end).
  int earliest_end = INT32_MAX;
  int keys = 0;  // The current block has this many keys, from `first_key` on.
  int first_key = 0;
  bool leads;  // Rows lie a stride apart, so the first tile of each head prefetches the next head's keys.
  const int64_t size = size_of(call.type);
  const bool in_pairs = HAS_PAIRS && call.type == BF16 && call.head_dim % 2 == 0;  // Otherwise bf16 is widened.
  int64_t slot[TILE];                                                              // Each is token * heads + head.
  const float *queries[TILE], *k[BLOCK], *v[BLOCK];
  int64_t bias_rows[TILE];
  Ints lo[2] = {};
  Ints hi[2] = {};
  Bits streams[2] = {};  // These are the queries' dropout seeds.
  Floats query[MAX_DIM][2], scores[BLOCK][2];
  float staged[BLOCK * MAX_DIM];  // It holds a block of bf16 rows, in the form that the product takes.

  Tile(const Call &call, int kv_head, int64_t first, int count, bool leads)
      : call(call), kv_head(kv_head), count(count), leads(leads) {
    int group = call.heads / call.kv_heads;
    for (int lane = 0; lane < count; lane++) {
      int64_t token = group == 1 ? first + lane : (first + lane) / group;
      int64_t head = kv_head * group + (first + lane - token * group);
      int from = call.lo[token];
      lo[lane / LANES][lane % LANES] = from;
      int to = call.hi[token];
      hi[lane / LANES][lane % LANES] = to;
      if (from < to) {
        start = from < start ? from : start;
        end = to > end ? to : end;
      }
      latest_start = from > latest_start ? from : latest_start;
      earliest_end = to < earliest_end ? to : earliest_end;
      slot[lane] = token * call.heads + head;
      const char *own = call.q + (token * call.q_stride + head * call.q_head_stride) * size;
      queries[lane] = (const float *)own;
      prefetch(own + group * call.q_head_stride * size, call.head_dim * size);
      prefetch(call.out + (slot[lane] + group) * call.value_dim * size, call.value_dim * size);
      if (call.seed) streams[lane / LANES][lane % LANES] = uint32_t(call.seed[2 * slot[lane]]) | 1;
      if (call.bias)
        bias_rows[lane] = call.q_places[2 * token] * call.bias_row_stride + head * call.bias_head_stride +
                          call.q_places[2 * token + 1] * call.bias_q_stride;
    }
    widen(queries, count, call.head_dim);
    to_lanes(queries, call.head_dim >> in_pairs, query);
    for (int d = 0; !in_pairs && d < call.head_dim; d++)
      for (int n = 0; n < N; n++) query[d][n] *= float(call.scale * LOG2_E);
  }

  // Converts bf16 rows to fp32 in `staged`, and points `rows` at the copies, unless they are multiplied in pairs.
  void widen(const float **rows, int number, int width) {
    for (int j = 0; call.type == BF16 && !in_pairs && j < number; j++) {
      convert((const Half *)rows[j], staged + j * width, width);
      rows[j] = staged + j * width;
    }
  }

  // Transposes one row for each query into [size][TILE]. `from_lanes` is its inverse.
  void to_lanes(const float *const *rows, int size, Floats (*lanes)[2]) const {
    for (int n = 0; n < N; n++)
      for (int d = 0; d < size; d += LANES) {
        Floats square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) {
          square[i] = n * LANES + i < count ? load(rows[n * LANES + i] + d, size - d) : Floats{};
        }
        transpose(square);
        UNROLLED for (int i = 0; i < LANES; i++) lanes[d + i][n] = square[i];
      }
  }

  void from_lanes(const Floats (*lanes)[2], int size, float *const *rows) const {
    for (int n = 0; n < N; n++)
      for (int d = 0; d < size; d += LANES) {
        Floats square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = d + i < size ? lanes[d + i][n] : Floats{};
        transpose(square);
        UNROLLED for (int i = 0; i < LANES; i++) {
          if (n * LANES + i < count) store(rows[n * LANES + i] + d, square[i], size - d);
        }
      }
  }

  // Fills `scores` for the block of keys from `first` on. They are in base 2, and -inf where hidden.
  void score(int first) {
    first_key = first;
    keys = end - first < BLOCK ? end - first : BLOCK;
    for (int j = 0; j < keys; j++) {
      int64_t row = call.key_index ? call.key_index[first + j] : first + j;
      const char *key = call.k + (row * call.k_stride + kv_head * call.k_head_stride) * size;
      const char *value = call.v + (row * call.v_stride + kv_head * call.v_head_stride) * size;
      k[j] = (const float *)key;
      v[j] = (const float *)value;
      if (leads) {
        prefetch(key + call.k_head_stride * size, call.head_dim * size);
        prefetch(value + call.v_head_stride * size, call.value_dim * size);
      }
    }
    widen(k, keys, call.head_dim);
    const auto zero = [](int, int) { return Floats{}; };
    const auto key_word = [&](int j, int d) { return k[j][d]; };
    if (HAS_PAIRS && in_pairs) {
      products<N, Bf16Multiplier>(keys, call.head_dim / 2, zero, key_word, query, scores);
      for (int j = 0; j < keys; j++)
        for (int n = 0; n < N; n++) scores[j][n] *= float(call.scale * LOG2_E);
    } else {
      products<N>(keys, call.head_dim, zero, key_word, query, scores);
    }
    for (int j = 0; call.bias && j < keys; j++) {
      int64_t column = call.k_places[2 * (first + j) + 1] * call.bias_k_stride;
      Floats added[2] = {};
      for (int lane = 0; lane < count; lane++) {
        const int64_t at = bias_rows[lane] + column;
        ((float *)added)[lane] = !call.bias_is_mask                 ? ((const float *)call.bias)[at]
                                 : ((const uint8_t *)call.bias)[at] ? 0
                                                                    : -INFINITY;
      }
      for (int n = 0; n < N; n++)  // The lowest float mustn't overflow to -inf, which means hidden.
        scores[j][n] += (((added[n] < -1e38f) & (added[n] > -INFINITY)) ? splat(-1e38f) : added[n]) * LOG2_E;
    }
    for (int j = 0, at = first; j < keys; j++, at++)
      for (int n = 0; n < N && (at < latest_start || at >= earliest_end); n++)
        scores[j][n] = ((lo[n] <= at) & (hi[n] > at)) ? scores[j][n] : splat(-INFINITY);
  }

  // Applies dropout to key j's weights, by the rule in attention/dropout.py.
  Floats dropped(Floats x, int j, int n) const {
    const Ints product = (Ints)(streams[n] * (uint32_t(call.seed[2 * (first_key + j) + 1]) | 1));
    return product < int32_t(call.drop_below) ? Floats{} : x * float(call.keep_scale);
  }

  // Joins each two neighbouring keys' values into words, and their weights too. Returns the number of pairs.
  int pair_keys() {
    for (int j = 0; j < keys; j += 2) {
      const bool is_odd = j + 1 == keys;
      const Half *low = (const Half *)v[j];
      const Half *high = (const Half *)v[j + !is_odd];
      uint32_t *words = (uint32_t *)staged + j / 2 * call.value_dim;
      uint32_t kept = is_odd ? 0 : ~0u;
      SIMD for (int d = 0; d < call.value_dim; d++) words[d] = low[d] | (uint32_t(high[d]) << 16 & kept);
      v[j / 2] = (const float *)words;
      for (int n = 0; n < N; n++) scores[j / 2][n] = paired(scores[j][n], is_odd ? Floats{} : scores[j + 1][n]);
    }
    return (keys + 1) / 2;
  }

  void forward() {
    Floats total[MAX_DIM][2], peak[2];
    Floats weight[2] = {};
    Floats decay[2];
    for (int n = 0; n < N; n++) peak[n] = splat(-INFINITY);
    for (int first = start; first < end; first += BLOCK) {
      score(first);
      for (int n = 0; n < N; n++) {
        Floats highest = peak[n];
        Floats sum = {};
        for (int j = 0; j < keys; j++) highest = scores[j][n] > highest ? scores[j][n] : highest;
        Floats shift = highest == -INFINITY ? Floats{} : highest;
        for (int j = 0; j < keys; j++) {
          scores[j][n] = exp2_of(scores[j][n] - shift);
          sum += scores[j][n];
        }
        for (int j = 0; call.seed && j < keys; j++) scores[j][n] = dropped(scores[j][n], j, n);
        decay[n] = exp2_of(peak[n] - shift);
        peak[n] = highest;
        weight[n] = weight[n] * decay[n] + sum;
      }
      auto so_far = [&](int d, int n) { return first == start ? Floats{} : total[d][n] * decay[n]; };
      widen(v, keys, call.value_dim);
      const auto value_word = [&](int d, int j) { return v[j][d]; };
      if (HAS_PAIRS && in_pairs)
        products<N, Bf16Multiplier>(call.value_dim, pair_keys(), so_far, value_word, scores, total);
      else
        products<N>(call.value_dim, keys, so_far, value_word, scores, total);
    }
    for (int n = 0; n < N; n++) {
      Floats share = 1.0f / weight[n];
      for (int d = 0; d < call.value_dim; d++)
        total[d][n] = start >= end ? Floats{} : weight[n] == 0 ? Floats{} : total[d][n] * share;
    }
    float *rows[TILE];
    for (int lane = 0; lane < count; lane++)
      rows[lane] = call.type == BF16 ? staged + lane * call.value_dim : (float *)call.out + slot[lane] * call.value_dim;
    from_lanes(total, call.value_dim, rows);
    for (int lane = 0; call.type == BF16 && lane < count; lane++)
      convert(rows[lane], (Half *)call.out + slot[lane] * call.value_dim, call.value_dim);
    for (int lane = 0; call.lse && lane < count; lane++)
      call.lse[slot[lane]] = peak[lane / LANES][lane % LANES] / LOG2_E + logf(weight[lane / LANES][lane % LANES]);
  }

  // Adds to each key's gradient the rows of this tile, weighted. Here the lanes are features.
  void add_to_keys(const Floats (*weights)[2], const float *const *rows, int size, float *gradients) const {
    Floats features[TILE][2] = {}, sums[BLOCK][2];
    for (int d = 0; d < size; d += TILE) {
      int width = size - d < TILE ? size - d : TILE;
      for (int lane = 0; lane < count; lane++)
        width == TILE ? memcpy(features[lane], rows[lane] + d, 4 * TILE)
                      : memcpy(features[lane], rows[lane] + d, 4 * width);
      auto weight = [&](int j, int lane) { return ((const float *)weights[j])[lane]; };
      products<2>(
          keys, count, [](int, int) { return Floats{}; }, weight, features, sums);
      for (int j = 0; j < keys; j++) {
        float *row = gradients + ((first_key + j) * call.kv_heads + kv_head) * size + d;
        SIMD for (int i = 0; i < width; i++) row[i] += ((const float *)sums[j])[i];
      }
    }
  }

  void backward() {
    const float *d_outs[TILE];
    float *d_queries[TILE];
    Floats d_out[MAX_DIM][2], d_query[MAX_DIM][2], d_scores[BLOCK][2];
    Floats shift[2] = {};
    Floats delta[2] = {};
    for (int lane = 0; lane < count; lane++) {
      float lse = call.lse[slot[lane]];
      d_outs[lane] = call.d_out + slot[lane] * call.value_dim;
      d_queries[lane] = call.d_q + slot[lane] * call.head_dim;
      shift[lane / LANES][lane % LANES] = lse == -INFINITY ? 0 : lse * LOG2_E;
      delta[lane / LANES][lane % LANES] = call.delta[slot[lane]];
    }
    to_lanes(d_outs, call.value_dim, d_out);
    memset(d_query, 0, call.head_dim * sizeof(d_query[0]));
    for (int first = start; first < end; first += BLOCK) {
      score(first);
      products<N>(
          keys, call.value_dim, [](int, int) { return Floats{}; }, [&](int j, int d) { return v[j][d]; }, d_out,
          d_scores);
      for (int j = 0; j < keys; j++)
        for (int n = 0; n < N; n++) {
          Floats share = exp2_of(scores[j][n] - shift[n]);
          Floats kept = call.seed ? dropped(share, j, n) : share;
          scores[j][n] = kept;
          d_scores[j][n] = (kept * d_scores[j][n] - share * delta[n]) * float(call.scale);
        }
      auto so_far = [&](int d, int n) { return d_query[d][n]; };
      products<N>(
          call.head_dim, keys, so_far, [&](int d, int j) { return k[j][d]; }, d_scores, d_query);
      add_to_keys(scores, d_outs, call.value_dim, call.d_v);
      add_to_keys(d_scores, queries, call.head_dim, call.d_k);
    }
    from_lanes(d_query, call.head_dim, d_queries);
  }
};

template <bool BACKWARD>
static void run_tiles(const Call &call, int kv_head, int64_t first_token, int64_t end_token) {
  int64_t group = call.heads / call.kv_heads;
  for (int64_t first = first_token * group, end = end_token * group; first < end; first += TILE) {
    int count = end - first < TILE ? end - first : TILE;
    auto run = [](auto &&tile) { BACKWARD ? tile.backward() : tile.forward(); };
    bool leads = first == first_token * group && call.hi[first_token] - call.lo[first_token] <= 4 * BLOCK;
    count > LANES ? run(Tile<2>(call, kv_head, first, count, leads)) : run(Tile<1>(call, kv_head, first, count, leads));
  }
}

// A thread takes a task's heads together, which lie side by side, if there are tasks enough for all.
static int heads_at_once(const Call &call, int64_t tasks) { return tasks >= 8 * call.threads ? call.kv_heads : 1; }

static void write_entries(const Call &call, char *cache, int64_t stride, int64_t head_stride, const char *entry,
                          int64_t width) {
  const int64_t size = size_of(call.type);
  for (int64_t i = 0; i < call.offsets[call.segments]; i++)
    for (int64_t head = 0; head < call.kv_heads; head++, entry += width * size)
      memcpy(cache + (call.new_rows[i] * stride + head * head_stride) * size, entry, width * size);
}

// Segment s owns the tasks from offsets[s] / QUERIES_PER_TASK + s on, which is always enough.
extern "C" void forward(const Call *call) {
  if (call->new_k) write_entries(*call, call->k, call->k_stride, call->k_head_stride, call->new_k, call->head_dim);
  if (call->new_v) write_entries(*call, call->v, call->v_stride, call->v_head_stride, call->new_v, call->value_dim);
  const int32_t *offsets = call->offsets;
  int64_t tasks = offsets[call->segments] / QUERIES_PER_TASK + call->segments;
  share_tasks(call->threads, tasks * call->kv_heads, heads_at_once(*call, tasks), [&](int64_t index) {
    int64_t task = index / call->kv_heads;
    int64_t segment = 0;
    for (int64_t after = call->segments; after - segment > 1;) {
      int64_t middle = (segment + after) / 2;
      (offsets[middle] / QUERIES_PER_TASK + middle <= task ? segment : after) = middle;
    }
    int64_t first = offsets[segment] + (task - offsets[segment] / QUERIES_PER_TASK - segment) * QUERIES_PER_TASK;
    int64_t end = first + QUERIES_PER_TASK < offsets[segment + 1] ? first + QUERIES_PER_TASK : offsets[segment + 1];
    run_tiles<false>(*call, index % call->kv_heads, first, end);
  });
}

// One task has all of a segment's keys for one head, so no two add to the same gradient.
extern "C" void backward(const Call *call) {
  share_tasks(call->threads, call->segments * call->kv_heads, heads_at_once(*call, call->segments), [&](int64_t index) {
    const int32_t *bounds = call->offsets + index / call->kv_heads;
    run_tiles<true>(*call, index % call->kv_heads, bounds[0], bounds[1]);
  });
}
