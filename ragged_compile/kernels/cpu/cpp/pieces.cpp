// Runs a piece's instructions over its rows, a block at a time, and runs pieces and attention in turn.
//
// Layout:
//   a piece's code   | Piece | `count` Instructions | fp32 constants |
//   a table          | constants | row memory | block memory | the inputs, then the outputs |   (addresses)
//   the workspace    | for each thread: a panel, a spare panel, row memory | blocks | weights packed in this call |
// Row memory holds one row's values between two products. A block holds, at `block_stride` bytes a row, the values that
// a product reads or writes, or that must outlast one. Packed weights are each product's panels, in order. Those that
// were packed ahead follow one cache line, whose first byte says whether the panels are halved.

#include "attention.h"
#include "row_ops.h"
#include "threads.h"

OpenMp openmp;

constexpr int64_t ROWS_OF_A_THREAD = 96;  // A thread's own block stays in the cache from the first product to the last.
constexpr int64_t ROWS_OF_ALL = 384;      // A block that the threads share has up to this many rows.

enum Home { CONSTANTS, ROW_MEMORY, BLOCK_MEMORY, TENSORS };  // These are the first entries of a table.

// The head of a piece's code, as cpu/instructions.py encodes it.
struct Piece {
  int64_t count, tensors, row_bytes, block_stride;

  const Instruction *begin() const { return (const Instruction *)(this + 1); }
  const Instruction *end() const { return begin() + count; }

  const Instruction *next_product(const Instruction *from) const {
    while (from < end() && from->op != PRODUCT) from++;
    return from;
  }

  template <typename Function>
  void each_product(Table table, bool is_halved, Function function) const {
    for (const Instruction &what : *this)
      if (what.op == PRODUCT) with_product(what, table, is_halved, function);
  }

  int64_t packed_bytes(bool is_halved) const {
    int64_t bytes = 0;
    each_product(nullptr, is_halved, [&](auto product) { bytes += product.panels() * product.panel_bytes(); });
    return bytes;
  }

  int64_t panel_bytes() const {
    int64_t bytes = 0;
    each_product(nullptr, false,
                 [&](auto product) { bytes = bytes > product.panel_bytes() ? bytes : product.panel_bytes(); });
    return parts_of(bytes, LINE) * LINE;
  }
};

// How one call runs a piece. cpu/cpp_pieces.py fills this in, in this order.
struct Schedule {
  const Piece *piece;
  int64_t is_packed;  // The weights were packed ahead, and their address follows the tensors'.
  int64_t by_rows;    // Each thread takes its own rows, and not its own outputs.
};

// The sizes of the parts of a call's workspace.
struct Workspace {
  int64_t panel_bytes, own_bytes, block_bytes, packed_at, bytes;

  Workspace(const Schedule &schedule, int64_t rows, int64_t threads) {
    const Piece &piece = *schedule.piece;
    panel_bytes = piece.panel_bytes();
    own_bytes = piece.row_bytes + 2 * panel_bytes;
    block_bytes = least(rows, schedule.by_rows ? ROWS_OF_A_THREAD : ROWS_OF_ALL) * piece.block_stride;
    packed_at = threads * own_bytes + (schedule.by_rows ? threads : 1) * block_bytes;
    bytes = packed_at + (schedule.by_rows && !schedule.is_packed ? piece.packed_bytes(false) : 0);
  }
};

// Packs every product's weight. All the threads of a parallel region must call it, each with its own scratch panels.
static void pack_all(const Piece &piece, Table table, char *packed, bool is_halved, Floats *own, float *spare) {
  piece.each_product(table, is_halved, [&](auto product) {
    const Share panels = own_share(0, product.panels());
    for (int64_t panel = panels.first; panel < panels.end; panel++) {
      Floats *to = (Floats *)(packed + panel * product.panel_bytes());
      product.pack(panel, product.is_halved ? own : to, spare);
      if (product.is_halved) product.halve(own, to);
    }
    packed += product.panels() * product.panel_bytes();
  });
  openmp.barrier();
}

// Takes one block of rows through the whole piece, on this thread alone.
static void run_own_rows(const Piece &piece, Table table, const char *packed, bool is_halved, int64_t first,
                         int64_t end) {
  for (const Instruction *what = piece.begin(), *next; what < piece.end(); what = next) {
    if ((next = piece.next_product(what)) != what) {
      for (int64_t row = first; row < end; row++) run_row(what, next, table, row);
      continue;
    }
    with_product(*next++, table, is_halved, [&](auto product) {
      for (int64_t panel = 0, bytes = product.panel_bytes(); panel < product.panels(); panel++, packed += bytes)
        product.with_panel(panel, (const Floats *)packed, first, end, {packed + bytes, bytes});
    });
  }
}

// Takes one block through the piece with the other threads. They share out each product's panels, and other ops' rows.
static void run_own_outputs(const Piece &piece, Table table, const char *packed, bool is_halved, int64_t first,
                            int64_t end, char *own, float *spare) {
  for (const Instruction *what = piece.begin(), *next; what < piece.end(); what = next) {
    if ((next = piece.next_product(what)) != what) {
      const Share rows = own_share(first, end);
      for (int64_t row = rows.first; row < rows.end; row++) run_row(what, next, table, row);
      openmp.barrier();
      continue;
    }
    with_product(*next++, table, is_halved, [&](auto product) {
      const int64_t bytes = product.panel_bytes();
      const Share panels = own_share(0, product.panels());
      if (!packed && end - first <= product.FEW_ROWS && what->b.step == 1) {
        const Share vectors = own_share(0, parts_of(what->groups, LANES));
        const int64_t last = least(vectors.end * LANES, what->groups);
        if (end - first <= DOT_ROWS) return product.with_dots(vectors.first * LANES, last, first, end - first, spare);
        product.rows_to_lanes(first, end, (Floats *)own);
        return product.with_lanes(vectors.first * LANES, last, first, end, (Floats *)own, spare);
      }
      for (int64_t panel = panels.first; panel < panels.end; panel++) {
        if (packed) {
          const char *weights = packed + panel * bytes;  // Several tiles leave time to fetch the whole next panel.
          product.with_panel(panel, (const Floats *)weights, first, end,
                             {weights + (end - first > TALL ? bytes : AHEAD), bytes, end - first <= product.FEW_ROWS});
        } else {
          product.pack(panel, (Floats *)own, spare);
          product.with_panel(panel, (Floats *)own, first, end, {own, 0});
        }
      }
      if (packed) packed += product.panels() * bytes;
    });
    const bool shares_input = next < piece.end() && next->op == PRODUCT && !memcmp(&next->a, &what->a, sizeof(Operand));
    if (!shares_input) openmp.barrier();
  }
}

// Claims the next block, and returns its first row. Blocks shrink towards the end, so that the threads finish together.
static int64_t claim_rows(int64_t *taken, int64_t rows, int64_t threads, int64_t *end) {
  int64_t first = __atomic_load_n(taken, __ATOMIC_RELAXED);
  do {
    const int64_t share = threads == 1 ? rows : parts_of(parts_of(rows - first, threads + threads / 2), TALL) * TALL;
    *end = least(rows, first + least(ROWS_OF_A_THREAD, share > 3 * TALL ? share : 3 * TALL));
  } while (!__atomic_compare_exchange_n(taken, &first, *end, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return first;
}

extern "C" int64_t workspace_bytes(const Schedule *schedule, int64_t rows, int64_t threads) {
  return Workspace(*schedule, rows, threads).bytes;
}

extern "C" void run_piece(const Schedule *schedule, Table tensors, int64_t rows, int64_t threads, char *memory) {
  const Piece &piece = *schedule->piece;
  const Workspace space(*schedule, rows, threads);
  int64_t taken = 0;
  in_parallel(threads, [&] {
    const int64_t thread = openmp.thread_number();
    char *table[TENSORS + piece.tensors];
    char *own = memory + thread * space.own_bytes;
    char *packed = schedule->is_packed ? tensors[piece.tensors] + LINE : nullptr;
    const bool is_halved = packed && packed[-LINE];
    char *block = memory + threads * space.own_bytes + (schedule->by_rows ? thread * space.block_bytes : 0);
    float *spare = (float *)(own + space.panel_bytes);
    memcpy(table + TENSORS, tensors, piece.tensors * sizeof(char *));
    table[CONSTANTS] = (char *)piece.end();
    table[ROW_MEMORY] = own + 2 * space.panel_bytes;
    if (schedule->by_rows && !packed) {
      packed = memory + space.packed_at;
      pack_all(piece, table, packed, false, nullptr, spare);
    }
    for (int64_t first, end; schedule->by_rows && (first = claim_rows(&taken, rows, threads, &end)) < rows;) {
      table[BLOCK_MEMORY] = block - first * piece.block_stride;
      run_own_rows(piece, table, packed, is_halved, first, end);
    }
    for (int64_t first = 0, blocks = parts_of(rows, ROWS_OF_ALL), end; !schedule->by_rows && blocks;
         first = end, blocks--) {
      table[BLOCK_MEMORY] = block - first * piece.block_stride;
      end = first + parts_of(rows - first, blocks);
      run_own_outputs(piece, table, packed, is_halved, first, end, own, spare);
    }
  });
}

// Returns the size of the packed weights, or zero where packing would widen them: memory and bandwidth matter more.
extern "C" int64_t bytes_to_pack(const Piece *piece, int64_t is_halved) {
  bool widens = false;
  piece->each_product(nullptr, false, [&](auto product) { widens |= product.widens(); });
  return widens ? 0 : LINE + piece->packed_bytes(is_halved);
}

// Packs weights that won't change. `memory` is the workspace of a call with these packed weights.
extern "C" void pack_weights(const Schedule *schedule, Table tensors, int64_t is_halved, int64_t threads,
                             char *memory) {
  const Piece &piece = *schedule->piece;
  char *packed = tensors[piece.tensors];
  *packed = is_halved;
  in_parallel(threads, [&] {
    char *table[TENSORS + piece.tensors];
    memcpy(table + TENSORS, tensors, piece.tensors * sizeof(char *));
    char *own = memory + 2 * openmp.thread_number() * piece.panel_bytes();
    pack_all(piece, table, packed + LINE, is_halved, (Floats *)own, (float *)(own + piece.panel_bytes()));
  });
}

// A piece, or else attention. `slots` are its operands' indices in `values`. cpu/stages.py fills this in.
struct Stage {
  Schedule schedule;
  const Call *attention;
  int64_t operands;
  const int64_t *slots;
};

extern "C" void run_stages(const Stage *stages, int64_t count, Table values, int64_t rows, int64_t threads,
                           char *memory) {
  for (const Stage *stage = stages; stage < stages + count; stage++) {
    char *tensors[stage->operands];
    for (int64_t i = 0; i < stage->operands; i++) tensors[i] = values[stage->slots[i]];
    if (!stage->attention) {
      run_piece(&stage->schedule, tensors, rows, threads, memory);
      continue;
    }
    Call call = *stage->attention;
    memcpy(&call, tensors, sizeof tensors);
    forward(&call);
  }
}
