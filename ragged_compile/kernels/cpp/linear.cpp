// Linear layers in fp32, with their bias and GELU.

#include <vector>

#include "vectors.h"

constexpr int ROWS = 48, PANELS = 8;  // of one task, so that its inputs stay in the second-level cache

// linear/cpp.py fills this in, in this order.
struct Linear {
  const float *x, *panels, *bias;  // [rows, inputs]; [outputs / TILE, inputs, TILE]; [outputs], both rounded up
  float *out;
  int64_t rows, inputs, outputs, with_gelu, threads;
};

// x * Phi(x), by Abramowitz and Stegun's 7.1.26 for erfc, whose error is below fp32's rounding of 1.
INLINE Floats gelu(Floats x) {
  Floats t = 1.0f / (1.0f + 0.23164189f * (x < 0 ? -x : x));
  Floats series = t * (0.127414796f + t * (-0.142248368f + t * (0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f))));
  Floats tail = series * exp2_of(x * x * (-0.5f * LOG2_E));
  return x * (x < 0 ? tail : 1.0f - tail);
}

// Up to LANES rows of `size`, as every other vector of a panel.
static void to_lanes(const float *rows, int64_t count, int64_t size, Floats *panel) {
  for (int64_t i = 0; i < size; i += LANES) {
    Floats square[LANES];
    prefetch(rows + LANES * (size + i), LANES * LANES);  // the next call's rows, in order
    UNROLLED for (int r = 0; r < LANES; r++) square[r] = r < count ? load(rows + r * size + i, size - i) : Floats{};
    transpose(square);
    UNROLLED for (int r = 0; r < LANES; r++) if (i + r < size) panel[2 * (i + r)] = square[r];
  }
}

extern "C" int panel_width() { return TILE; }

// The bias and GELU are applied while a tile is in cache.
extern "C" void linear(const Linear *call) {
  const int64_t panels = (call->outputs + TILE - 1) / TILE, groups = (panels + PANELS - 1) / PANELS;
  const int64_t inputs = call->inputs, outputs = call->outputs;
#pragma omp parallel for schedule(guided) num_threads(call->threads)
  for (int64_t task = 0; task < (call->rows + ROWS - 1) / ROWS * groups; task++) {
    const int64_t first = task / groups * ROWS, first_panel = task % groups * PANELS;
    const int rows = call->rows - first < ROWS ? call->rows - first : ROWS;
    const float *x = call->x + first * inputs;
    for (int64_t panel = first_panel; panel < first_panel + PANELS && panel < panels; panel++) {
      const Floats *bias = (const Floats *)(call->bias + panel * TILE);
      Floats sums[ROWS][2];
      auto input = [=](int row, int i) { return x[row * inputs + i]; };
      float *tile = call->out + first * outputs + panel * TILE;
      auto start = [=](int row, int n) {  // the result's memory is fetched while its sums are made
        __builtin_prefetch(tile + row * outputs + n * LANES, 1);
        return bias[n];
      };
      products<2>(rows, inputs, start, input, (const Floats(*)[2])call->panels + panel * inputs, sums);
      for (int row = 0; call->with_gelu && row < rows; row++) sums[row][0] = gelu(sums[row][0]), sums[row][1] = gelu(sums[row][1]);
      const int64_t width = outputs - panel * TILE;
      for (int row = 0; row < rows; row++) {
        float *out = tile + row * outputs;
        width >= TILE ? memcpy(out, sums[row], 4 * TILE) : memcpy(out, sums[row], 4 * width);
      }
    }
  }
}

// `panels` is a plain [outputs, inputs] weight, which is packed first, into memory that every call reuses.
extern "C" void pack_and_linear(const Linear *call) {
  static thread_local std::vector<Floats> memory;
  const int64_t inputs = call->inputs, outputs = call->outputs, vectors = (outputs + TILE - 1) / TILE * 2;
  if (memory.size() < size_t(vectors * (inputs + 1))) memory.resize(vectors * (inputs + 1));
  Floats *panels = memory.data(), *bias = panels + vectors * inputs;
#pragma omp parallel for num_threads(call->threads)
  for (int64_t vector = 0; vector < vectors; vector++) {
    const int64_t first = vector * LANES;
    bias[vector] = call->bias && first < outputs ? load(call->bias + first, outputs - first) : Floats{};
    to_lanes(call->panels + first * inputs, outputs - first, inputs, panels + vector / 2 * inputs * 2 + vector % 2);
  }
  Linear packed = *call;
  packed.panels = (const float *)panels, packed.bias = (const float *)bias;
  linear(&packed);
}

// For a few rows, packing the weight would take longer than the product, so this reads it where it lies, a scalar at a
// time. `panels` is a plain [outputs, inputs] weight, and the lanes are rows.
extern "C" void linear_by_rows(const Linear *call) {
  const int64_t inputs = call->inputs, outputs = call->outputs, tiles = (call->rows + TILE - 1) / TILE;
  std::vector<Floats> turned(tiles * inputs * 2);
  for (int64_t first = 0; first < call->rows; first += LANES)
    to_lanes(call->x + first * inputs, call->rows - first, inputs, &turned[first / TILE * inputs * 2 + first / LANES % 2]);
  constexpr int SPAN = 24;  // outputs
#pragma omp parallel for schedule(guided) num_threads(call->threads)
  for (int64_t first = 0; first < outputs; first += SPAN) {
    const int span = outputs - first < SPAN ? outputs - first : SPAN;
    const float *weight = call->panels + first * inputs;
    auto bias = [=](int r, int) { return splat(call->bias ? call->bias[first + r] : 0); };
    auto scalar = [=](int r, int i) { return weight[r * inputs + i]; };
    for (int64_t tile = 0; tile < tiles; tile++) {
      Floats sums[SPAN][2];
      products<2>(span, inputs, bias, scalar, (const Floats(*)[2])turned.data() + tile * inputs, sums);
      for (int r = 0; call->with_gelu && r < span; r++) sums[r][0] = gelu(sums[r][0]), sums[r][1] = gelu(sums[r][1]);
      for (int64_t row = tile * TILE; row < call->rows && row < (tile + 1) * TILE; row++)
        for (int r = 0; r < span; r++) call->out[row * outputs + first + r] = ((float *)sums[r])[row % TILE];
    }
  }
}
