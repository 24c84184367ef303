// Matrix products of a block of rows with a weight, a panel of outputs at a time. The layout:
//
//   A WORD is 32 bits of adjacent inputs:   [    fp32    ]  or  [ bf16 | bf16 ]  or  [ i8 | i8 | i8 | i8 ]
//
//                                         PANEL outputs = WIDE vectors
//                                       +--------------+--------------+
//                               word 0  | w  w  ..  w  | w  w  ..  w  |  A PANEL is the weights of PANEL
//                               word 1  | w  w  ..  w  | w  w  ..  w  |  outputs, packed as [length][PANEL]
//                                  :    |      :       |      :       |  words, and so read front to back.
//             `length` words            +--------------+--------------+
//           +----------------+          +--------------+--------------+
//    row 0  | x  x   ..   x  |   --->   | s  s  ..  s  | s  s  ..  s  |  A TILE is the sums of up to TALL
//      :    |       :        |          |      :       |      :       |  rows with one panel. They stay in
//    row 5  | x  x   ..   x  |          | s  s  ..  s  | s  s  ..  s  |  registers until the last word.
//           +----------------+          +--------------+--------------+
//
// Step i copies word i of each row into every lane, multiplies it by word i of the panel, and adds that to the tile.
//
// A HALVED panel holds fp32 weights whose low 16 bits are all zero, as they are in a model that was saved in bf16. Each
// lane then holds the upper halves of two words, the even one below, so the panel streams from memory twice as fast.

#pragma once

#include "instructions.h"
#include "multipliers.h"

constexpr int WIDE = REGISTERS / 8;
constexpr int PANEL = WIDE * LANES;
constexpr int TALL = 6;
constexpr int DOT_ROWS = 3;  // `dots` takes up to this many rows.
constexpr int DOT_OUTPUTS = 4;
constexpr int AHEAD = 10240;  // Weights that are read only once are prefetched this many bytes ahead.
constexpr int LANE_OUTPUTS = LANES < 8 ? LANES : 8;  // `in_lanes` takes this many outputs at once.
#if defined(__SSE4A__)  // On AMD's processors such weights stream past the caches, so Python's own data stays in them.
constexpr int READ_ONCE = 0;
#else
constexpr int READ_ONCE = 2;
#endif

// Memory that will be needed next is fetched a little at a time, behind the arithmetic.
struct Ahead {
  const char *start;
  int64_t bytes;
  bool is_read_once = false;
};

// The corrections to a row's int8 sums. They follow the row's words, where the multiplier shifts the weights.
struct Remainder {
  int32_t excess, count;  // The shift adds `excess` to each of the row's sums. There are `count` halves.
  struct Half {
    int32_t at;
    int8_t bytes[4];
  } halves[];
};

// One product instruction, in the type that `Multiplier` multiplies.
template <typename Multiplier>
struct Product {
  using Element = typename Multiplier::Element;
  using Sum = typename Multiplier::Sum;
  static constexpr int PER_WORD = 4 / sizeof(Element);
  // Up to this many rows, packing the weights doesn't pay. Int8 has no `in_lanes`, and narrow vectors gain nothing by
  // it.
  static constexpr int FEW_ROWS = PER_WORD == 4 || LANES < 8 ? DOT_ROWS : 2 * LANES;

  const Instruction &what;
  Table table;
  bool is_halved;                                         // This says how its packed panels are laid out.
  const int64_t length = parts_of(what.width, PER_WORD);  // A row has this many words.

  int64_t panels() const { return parts_of(what.groups, PANEL); }
  int64_t panel_bytes() const { return 4 * PANEL * (is_halved ? parts_of(length, 2) : length); }
  bool widens() const { return int64_t(sizeof(Element)) > size_of(what.b.type); }

  static void to_words(Type type, const void *from, Element *to, int64_t count, int64_t step) {
    convert_from(type, from, to, count, step);
    end_words(to, count);
  }

  // Fills the last word, and writes the `Remainder`. A word that could saturate is halved, and its other half listed.
  static void end_words(Element *to, int64_t count) {
    const int64_t length = parts_of(count, PER_WORD);
    memset(to + count, 0, 4 * LANES);
    if constexpr (Multiplier::SHIFTS_WEIGHTS) {
      Ints sums = {};
      int32_t halves = 0;
      Remainder::Half listed[Multiplier::SATURATES ? length : 1];
      for (int64_t i = 0; i < length; i += LANES) {
        const Floats words = load(to + 4 * i);
        const Ints low = byte_of(words, 0) + byte_of(words, 1);
        const Ints high = byte_of(words, 2) + byte_of(words, 3);
        const Ints none = {};
        const Ints risky = ((Bits)(low + 128) > 256) | ((Bits)(high + 128) > 256);
        sums += low + high;
        if (!Multiplier::SATURATES || !memcmp(&risky, &none, sizeof none)) continue;
        for (int lane = 0; lane < LANES; lane++) {
          if (!risky[lane]) continue;
          Remainder::Half &half = listed[halves++] = {int32_t(i + lane)};
          for (int byte = 0; byte < 4; byte++) {
            half.bytes[byte] = to[4 * half.at + byte] >> 1;
            to[4 * half.at + byte] -= half.bytes[byte];
          }
        }
      }
      Remainder &rest = *(Remainder *)(to + 4 * length);
      rest.excess = 0;
      rest.count = halves;
      for (int lane = 0; lane < LANES; lane++) rest.excess += 128 * sums[lane];
      for (int i = 0; i < halves; i++) rest.halves[i] = listed[i];
    }
  }

  static const Remainder &remainder_of(const char *row, int64_t length) {
    return *(const Remainder *)(row + 4 * length);
  }

  // Returns one output's weights as words: in place if they can be read so, or else converted into `spare`.
  const float *weights_of(int64_t output, float *spare) const {
    const char *weights = address(what.b, table, 0, least(output, what.groups - 1));
    const bool rounds = what.precision == BF16 && what.b.type == FP32;
    const bool is_element = !widens() && int64_t(sizeof(Element)) == size_of(what.b.type) && !rounds;
    if (is_element && what.b.step == 1 && what.width % PER_WORD == 0) return (const float *)weights;
    spare[length - 1] = 0;
    convert_from(what.b.type, weights, (Element *)spare, what.width, what.b.step);
    if (rounds && PER_WORD == 1) round_to_bf16(spare, what.width);
    return spare;
  }

  INLINE Floats shifted(Floats weights) {
    return Multiplier::SHIFTS_WEIGHTS ? (Floats)((Bits)weights ^ 0x80808080u) : weights;
  }

  // Returns the memory of a panel's unpacked weights, to be prefetched.
  Ahead source_of(int64_t panel) const {
    return {address(what.b, table, 0, panel * PANEL),
            what.b.step == 1 && panel < panels() ? PANEL * what.b.group_stride : 0};
  }

  // Packs one panel of the weight into `to`. `spare` is scratch memory with room for a panel.
  void pack(int64_t panel, Floats *to, float *spare) const {
    const Ahead next = source_of(panel + 1);
    for (int n = 0; n < WIDE; n++) {
      const int64_t first = panel * PANEL + n * LANES;
      if (what.precision == FP32 && what.b.type == FP32 && what.b.group_stride == 4 && first + LANES <= what.groups) {
        for (int64_t i = 0; i < length; i++)
          to[i * WIDE + n] = load(address(what.b, table, 0, first) + 4 * i * what.b.step);
        continue;
      }
      const float *rows[LANES];
      for (int r = 0; r < LANES; r++) rows[r] = weights_of(first + r, spare + r * length);
      int64_t i = 0;
      for (const int64_t share = next.bytes / (WIDE * length); i + LANES <= length; i += LANES) {
        Floats square[LANES];
        prefetch(next.start + (n * length + i) * share, LANES * share);
        UNROLLED for (int r = 0; r < LANES; r++) square[r] = load(rows[r] + i);
        transpose(square);
        UNROLLED for (int r = 0; r < LANES; r++) to[(i + r) * WIDE + n] = shifted(square[r]);
      }
      for (; i < length; i++) {
        Ints words;
        for (int r = 0; r < LANES; r++) words[r] = ((const int32_t *)rows[r])[i];
        to[i * WIDE + n] = shifted((Floats)words);
      }
    }
  }

  // Turns a packed panel into a halved one.
  void halve(const Floats *from, Floats *to) const {
    for (int64_t i = 0; i < length; i += 2)
      for (int n = 0; n < WIDE; n++) {
        const Bits odd = i + 1 < length ? (Bits)from[(i + 1) * WIDE + n] : Bits{};
        to[i / 2 * WIDE + n] = (Floats)((Bits)from[i * WIDE + n] >> 16 | odd);
      }
  }

  // Computes one tile of R rows. Meanwhile it prefetches from `ahead`, which moves `pace` bytes for each two words.
  template <int R, bool HALVED>
  static __attribute__((noinline)) void tile(const char *x, int64_t x_stride, const Floats *panel, int64_t length,
                                             const float *bias, char *out, int64_t out_stride, const char *ahead,
                                             int64_t pace, bool is_read_once) {
    Sum sums[R][WIDE] = {};
    const auto add_word = [&](int64_t even, int is_odd) __attribute__((always_inline)) {
      const int64_t i = even + is_odd;
      Floats weights[WIDE];
      UNROLLED for (int n = 0; n < WIDE; n++) {
        const Bits word = (Bits)panel[(HALVED ? even >> 1 : i) * WIDE + n];
        weights[n] = in_register((Floats)(!HALVED ? word : is_odd ? word & 0xffff0000u : word << 16));
      }
      UNROLLED for (int r = 0; r < R; r++) {
        const Floats word = splat_word(x + r * x_stride + 4 * i);
        UNROLLED for (int n = 0; n < WIDE; n++) sums[r][n] = Multiplier::add(sums[r][n], word, weights[n]);
      }
    };
    UNROLLED for (int r = 0; r < R; r++) {
      UNROLLED for (int at = 0; at < 4 * PANEL; at += LINE) __builtin_prefetch(out + r * out_stride + at, 1);
    }
    int64_t i = 0;
    for (; i + 2 <= length; i += 2, ahead += pace) {
      for (int line = 0; line < pace; line += LINE)
        is_read_once ? __builtin_prefetch(ahead + line, 0, READ_ONCE) : __builtin_prefetch(ahead + line, 0, 2);
      add_word(i, 0);
      add_word(i, 1);
    }
    if (i < length) add_word(i, 0);
    UNROLLED for (int r = 0; r < R; r++) {
      if constexpr (Multiplier::SHIFTS_WEIGHTS) {
        const Remainder &rest = remainder_of(x + r * x_stride, length);
        UNROLLED for (int n = 0; n < WIDE; n++) sums[r][n] -= rest.excess;
        for (const auto *half = rest.halves; Multiplier::SATURATES && half < rest.halves + rest.count; half++)
          UNROLLED for (int n = 0; n < WIDE; n++) {
            sums[r][n] = Multiplier::add(sums[r][n], splat_word(half->bytes), panel[half->at * WIDE + n]);
          }
      }
      UNROLLED for (int n = 0; n < WIDE; n++) {
        store(out + r * out_stride + 4 * n * LANES,
              __builtin_convertvector(sums[r][n], Floats) + load(bias + n * LANES));
      }
    }
  }

  // Multiplies the rows [row, end) by one packed panel, a tile at a time. A last, partial panel goes through `edge`.
  void with_panel(int64_t panel, const Floats *packed, int64_t row, int64_t end, Ahead next) const {
    constexpr bool H = PER_WORD == 1;  // Only fp32 is ever halved.
    constexpr decltype(&tile<1, H>) TILES[2][TALL] = {
        {tile<1, false>, tile<2, false>, tile<3, false>, tile<4, false>, tile<5, false>, tile<6, false>},
        {tile<1, H>, tile<2, H>, tile<3, H>, tile<4, H>, tile<5, H>, tile<6, H>}};
    const int64_t first = panel * PANEL;
    const int64_t outputs = least(PANEL, what.groups - first);
    const int64_t tiles = parts_of(end - row, TALL);
    const int64_t share = next.bytes / tiles;
    const int64_t pace = parts_of(2 * share, length);
    const int64_t shortest = (end - row) / tiles;
    const int64_t taller = (end - row) % tiles;  // This many tiles get one more row.
    const int64_t x_stride = what.a.row_stride;
    const int64_t out_stride = what.out.row_stride;
    char *x = address(what.a, table, row);
    char *out = address(what.out, table, row) + 4 * first;
    float bias[PANEL] = {};
    float edge[TALL][PANEL];
    for (int n = 0; what.c.home >= 0 && n < WIDE && n * LANES < outputs; n++)
      store(bias + n * LANES, load(address(what.c, table, 0) + 4 * (first + n * LANES), outputs - n * LANES));
    for (int64_t at = 0, rows; at < tiles; at++, x += rows * x_stride, out += rows * out_stride, next.start += share) {
      rows = shortest + (at < taller);
      const auto multiply = TILES[is_halved][rows - 1];
      if (outputs == PANEL) {
        multiply(x, x_stride, packed, length, bias, out, out_stride, next.start, pace, next.is_read_once);
        continue;
      }
      multiply(x, x_stride, packed, length, bias, (char *)edge, 4 * PANEL, next.start, pace, next.is_read_once);
      for (int r = 0; r < rows; r++) memcpy(out + r * out_stride, edge[r], 4 * outputs);
    }
  }

  // Multiplies one to three rows by unpacked weights, as packing would take longer. The lanes run along the inputs.
  template <int R>
  static __attribute__((noinline)) void dots(const char *x, int64_t x_stride, const float *const *weights,
                                             int64_t length, Sum *out, const char *ahead) {
    constexpr int COUNT = R * DOT_OUTPUTS;
    Sum sums[(COUNT + LANES - 1) / LANES * LANES] = {};
    const auto add_words = [&](int64_t i, auto get) __attribute__((always_inline)) {
      Floats words[R];
      UNROLLED for (int r = 0; r < R; r++) words[r] = in_register(get(x + r * x_stride + 4 * i));
      UNROLLED for (int n = 0; n < DOT_OUTPUTS; n++) {
        const Floats weight = in_register(shifted(get(weights[n] + i)));
        UNROLLED for (int r = 0; r < R; r++) {
          sums[r * DOT_OUTPUTS + n] = Multiplier::add(sums[r * DOT_OUTPUTS + n], words[r], weight);
        }
      }
    };
    int64_t i = 0;
    for (; i + LANES <= length; i += LANES, ahead += 4 * LANES * DOT_OUTPUTS) {
      UNROLLED for (int line = 0; line < 4 * LANES * DOT_OUTPUTS; line += LINE)
          __builtin_prefetch(ahead + line, 0, READ_ONCE);
      add_words(i, [](const void *from) { return load(from); });
    }
    if (i < length)
      add_words(i, [&](const void *from) {  // A call of memcpy here would keep the sums out of the registers.
        Ints words = {};
        UNROLLED for (int lane = 0; lane < LANES - 1; lane++) {
          words[lane] = i + lane < length ? ((const int32_t *)from)[lane] : 0;
        }
        return (Floats)words;
      });
    UNROLLED for (int at = 0; at < COUNT; at += LANES) out[at / LANES] = totals(sums + at);
  }

  // Returns what a row's `Remainder` adds to its sum with these weights.
  int32_t rest_of_dot(const char *row, const int8_t *weights) const {
    const Remainder &rest = remainder_of(row, length);
    int32_t sum = -rest.excess;
    for (const auto *half = rest.halves; half < rest.halves + rest.count; half++)
      for (int byte = 0; byte < 4; byte++) sum += half->bytes[byte] * (weights[4 * half->at + byte] + 128);
    return sum;
  }

  // Returns the unpacked weights that lie a little after this output's, to be prefetched while it is computed.
  const char *ahead_of(int64_t output) const { return address(what.b, table, 0, output) + AHEAD; }

  // Computes the outputs [first, last) for up to DOT_ROWS rows.
  void with_dots(int64_t first, int64_t last, int64_t row, int64_t rows, float *spare) const {
    constexpr decltype(&dots<1>) DOTS[] = {dots<1>, dots<2>, dots<3>};
    for (; first < last; first += DOT_OUTPUTS) {
      const float *weights[DOT_OUTPUTS];
      const float *bias = what.c.home < 0 ? nullptr : (float *)address(what.c, table, 0) + first;
      for (int n = 0; n < DOT_OUTPUTS; n++) weights[n] = weights_of(first + n, spare + n * length);
      Sum sums[(DOT_ROWS * DOT_OUTPUTS + LANES - 1) / LANES];
      DOTS[rows - 1](address(what.a, table, row), what.a.row_stride, weights, length, sums, ahead_of(first));
      for (int r = 0; r < rows; r++)
        for (int n = 0; n < least(DOT_OUTPUTS, what.groups - first); n++) {
          auto sum = sums[(r * DOT_OUTPUTS + n) / LANES][(r * DOT_OUTPUTS + n) % LANES];
          if constexpr (Multiplier::SHIFTS_WEIGHTS)
            sum += rest_of_dot(address(what.a, table, row + r), (const int8_t *)weights[n]);
          ((float *)address(what.out, table, row + r))[first + n] = sum + (bias ? bias[n] : 0);
        }
    }
  }

  // Transposes a few rows for `in_lanes`: each LANES of them become `length` vectors.
  void rows_to_lanes(int64_t row, int64_t end, Floats *to) const {
    for (; row < end; row += LANES, to += length)
      for (int64_t i = 0; i < length; i += LANES) {
        Floats square[LANES];
        for (int r = 0; r < LANES; r++)
          square[r] = load(address(what.a, table, least(row + r, end - 1)) + 4 * i, length - i);
        transpose(square);
        memcpy(to + i, square, least(LANES, length - i) * sizeof(Floats));
      }
  }

  // Multiplies a vector of rows by unpacked weights, each of which is copied into every lane.
  static __attribute__((noinline)) void in_lanes(const Floats *x, const float *const *weights, int64_t length,
                                                 Floats *out, const char *ahead) {
    Sum sums[LANE_OUTPUTS] = {};
    _Pragma("GCC unroll 2") for (int64_t i = 0; i < length; i++, ahead += 4 * LANE_OUTPUTS) {
      __builtin_prefetch(ahead, 0, READ_ONCE);
      UNROLLED for (int n = 0; n < LANE_OUTPUTS; n++) sums[n] =
          Multiplier::add(sums[n], x[i], splat_word(weights[n] + i));
    }
    UNROLLED for (int n = 0; n < LANE_OUTPUTS; n++) out[n] = (Floats)sums[n];
  }

  // Computes the outputs [first, last) for the rows [first_row, end), which `rows_to_lanes` has put in `x`.
  void with_lanes(int64_t first, int64_t last, int64_t first_row, int64_t end, const Floats *x, float *spare) const {
    for (; first < last; first += LANES) {
      const float *weights[LANES];
      const Floats bias = what.c.home < 0 ? Floats{} : load(address(what.c, table, 0) + 4 * first, what.groups - first);
      for (int n = 0; n < LANES; n++) weights[n] = weights_of(first + n, spare + n * length);
      for (int64_t row = first_row; row < end; row += LANES) {
        Floats sums[LANES];
        for (int n = 0; n < LANES; n += LANE_OUTPUTS)
          in_lanes(x + (row - first_row) / LANES * length, weights + n, length, sums + n,
                   ahead_of(first + n + LANE_OUTPUTS));
        transpose(sums);
        for (int r = 0; r < least(LANES, end - row); r++)
          store(address(what.out, table, row + r) + 4 * first, sums[r] + bias, what.groups - first);
      }
    }
  }
};

template <typename Function>
INLINE auto with_product(const Instruction &what, Table table, bool is_halved, Function function) {
  return with_multiplier(what.precision, [&](auto multiplier) {
    return function(Product<decltype(multiplier)>{what, table, is_halved && what.precision == FP32});
  });
}
