// What native/instructions.py encodes, in this order.

#pragma once

#include "elements.h"

enum Op : int64_t {
  PRODUCT, TO_WORDS, COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, MULTIPLY_ADD, CLAMP,
  RESCALE, QUANTIZE,
  ABSOLUTE, SQUARE_ROOT, ROUND, TANH, SIGMOID, ERF, GELU, SUM, LARGEST, SMALLEST, NORMALIZE,
};

// Each row has [groups, width] of it. `home` numbers an address in the call's table, and is -1 if there is no operand.
struct Operand {
  int64_t home;
  Type type;
  int64_t offset, row_stride, group_stride;  // in bytes
  int64_t step;                              // in elements
};

// A product's `groups` are its outputs, and `width` its inputs. It takes words, a weight and a bias.
struct Instruction {
  Op op;
  int64_t groups, width;
  Type precision;  // of a product's operands; for the others, BF16 rounds the result
  Operand out, a, b, c, d;
};

using Table = char *const *;

INLINE char *address(const Operand &operand, Table table, int64_t row, int64_t group = 0) {
  return table[operand.home] + operand.offset + row * operand.row_stride + group * operand.group_stride;
}
