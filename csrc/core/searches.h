// What a device's kernels are given to choose a matrix's codes and parameters.
//
// The searches are written once, for a V that is a number or a vector with a row in each lane. So
// every device and instruction set sums in the same order.
#pragma once

#include "core/scales.h"

namespace torchq {

// Both outputs are [rows][blocks]. Each column's importance is positive, and at most 1.
struct ClipSearchArgs {
  QType qtype;
  bool offsets;
  const float *matrix, *importance;
  int64_t rows, columns, block;
  float *scale, *bottom;
};

constexpr int kMostRoundedColumns = 64;

// Rounds some columns in order, for GPTQ. The arrays are [count][rows], of float or of double.
struct ColumnArgs {
  QType qtype;
  int count;
  int64_t rows;
  Array columns, targets;
  Array shares;  // [count][count]: how much of column i's error the later target j takes
  Array scale;   // 0 for a weight that must be zero
  Array offset;  // or null, for a symmetric grid
  Array rounded;
};

constexpr int kMostTrellisSteps = 256;

// Chooses the next codes of one chain in each row of a rotated matrix. Arrays are [steps][rows].
// Only the `kept` first steps are written, and move the states on. The others guide their choice.
struct TrellisArgs {
  int count;
  float table[64];  // Trellis::level_at
  int steps, kept;
  int64_t rows;
  const float* targets;
  uint8_t *states, *codes;
  float* levels;
};

// Reads and writes a search's rows in any one line of an array. The CPU has its like for vectors.
template <class T>
struct OneRow {
  using Value = T;

  TORCHQ_INLINE T read(const T* line) const { return line[row]; }
  TORCHQ_INLINE int32_t read(const uint8_t* line) const { return line[row]; }
  TORCHQ_INLINE void write(T* line, T value) const { line[row] = value; }
  TORCHQ_INLINE void write(uint8_t* line, int32_t value) const { line[row] = value; }

  int64_t row;
};

}  // namespace torchq
