// A chain of elementwise ops and row reductions. It takes a few rows at a time through all of its
// ops, so the values between them never leave the first cache.
#pragma once

#include <algorithm>
#include <span>

#include "engine/attention.h"
#include "kernels/cpu/row_ops.h"

namespace torchq::cpu {

// Gives the floats of at most `tile` adjacent rows, and may use the scratch to hold them. Several
// threads may ask for the same rows at once, but only one of them `publishes`.
struct RowSource {
  std::function<const float*(int64_t first, int64_t rows, uint8_t* scratch, bool publishes)> rows;
  int64_t tile = 1 << 30, scratch_bytes = 0, work_in_row = 0;

  // Calls visit(first row, count, floats) for each tile of a range.
  template <class Visit>
  void for_each_tile(int64_t begin, int64_t end, uint8_t* scratch, bool publishes,
                     Visit visit) const {
    for (int64_t count; begin < end; begin += count) {
      count = lesser(tile, end - begin);
      visit(begin, count, rows(begin, count, scratch, publishes));
    }
  }
};

inline RowSource rows_of(const float* matrix, int64_t columns) {
  return {[=](int64_t first, int64_t, uint8_t*, bool) { return matrix + first * columns; }};
}

// Where a chain's ops find some floats of each row.
struct Register {
  enum class Kind : uint8_t { Temporary, Constant, Input, Output } kind;
  int64_t width;
  const float* constant = nullptr;
};

struct Place {
  int32_t index = 0, offset = 0, group_stride = 0;  // the first is a register's
  bool repeats = false;
};

struct Instruction {
  RowOp op;
  int groups, count, limit;
  float number;
  Array table;
  Place result, a, b, c;
};

// What one run gives an input or an output register. The chain's row r is the row
// (r + first) / divisor % modulus - skipped of the data, which lets an input be broadcast.
struct Binding {
  float* data = nullptr;
  int64_t first = 0, divisor = 1, modulus = INT64_MAX, skipped = 0;
  RowWriter write = {};  // makes an input's rows, in place of `data`
};

class TORCHQ_EXPORT RowChain {
 public:
  // The register `result` is what a source gives, or -1. Throws if an op reaches beyond a register.
  RowChain(std::vector<Register>, std::vector<Instruction>, int result);

  const std::vector<Register>& registers() const { return registers_; }
  int64_t result_width() const { return result_ < 0 ? 0 : registers_[result_].width; }

  // Takes a binding for each input and output register, in their order. Outputs are written by
  // the calls that publish. The chain must outlive the source.
  RowSource bind(std::vector<Binding>) const;

 private:
  void run(std::span<const Binding>, int64_t first, int64_t rows, int64_t done, float* scratch,
           bool publishes) const;

  const std::vector<Register> registers_;
  const std::vector<Instruction> instructions_;
  const int result_;
  std::vector<int64_t> places_;  // in the scratch, for each register
  int64_t tile_, scratch_floats_ = 0, work_ = 0;
};

// Adds a stage that runs a source for its outputs alone.
TORCHQ_EXPORT void add_rows(Schedule&, int64_t rows, RowSource);

}  // namespace torchq::cpu
