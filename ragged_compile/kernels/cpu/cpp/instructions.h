// The instructions of a piece, as cpu/instructions.py encodes them. Its `Opcode` says what the ops do.
//
// Layout: every field is an int64, in the order given here. An operand has [groups, width] elements for each row, and
// a group starts at the byte table[home] + offset + row * row_stride + group * group_stride.

#pragma once

#include "elements.h"

enum Op : int64_t {
  PRODUCT,
  TO_WORDS,
  COPY,
  ADD,
  SUBTRACT,
  MULTIPLY,
  DIVIDE,
  MAXIMUM,
  MINIMUM,
  MULTIPLY_ADD,
  CLAMP,
  RESCALE,
  QUANTIZE,
  ABSOLUTE,
  SQUARE_ROOT,
  ROUND,
  TANH,
  SIGMOID,
  ERF,
  GELU,
  SUM,
  LARGEST,
  SMALLEST,
  NORMALIZE,
};

struct Operand {
  int64_t home;  // It indexes the call's table of addresses, and is -1 if there is no operand.
  Type type;
  int64_t offset, row_stride, group_stride;  // These count bytes.
  int64_t step;                              // It is the distance between a group's elements, in elements.
};

// A product's `groups` are its outputs, and `width` its inputs. Its a, b and c are words, a weight and a bias.
struct Instruction {
  Op op;
  int64_t groups, width;
  Type precision;  // It is the type that a product multiplies in. For other ops, BF16 rounds the result.
  Operand out, a, b, c, d;
};

using Table = char *const *;

INLINE char *address(const Operand &operand, Table table, int64_t row, int64_t group = 0) {
  return table[operand.home] + operand.offset + row * operand.row_stride + group * operand.group_stride;
}
