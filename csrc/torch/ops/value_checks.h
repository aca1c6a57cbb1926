// Checks of the parameters' values. Each device decides which parameters it can afford to read.
#pragma once

#include "torch/ops/types.h"

namespace torchq {

// NaN is in no interval.
struct Interval {
  double low, high;

  bool contains(double value) const { return low <= value && value <= high; }
};

// What one parameter's elements must be.
class Requirement {
 public:
  static Requirement of_scale(const QType& qtype, ScalarType precision);
  static Requirement of_tensor_scale(ScalarType precision);
  // For a zero point of the dtype `given`. Empty if every value of that dtype will do.
  static std::optional<Requirement> of_zero_point(const QType& qtype, ScalarType given);

  // `index` is the position in the flattened tensor, if it has more than one element.
  [[noreturn]] void reject(double value, Axis index = {}) const;

  void check(double value) const {
    if (!interval.contains(float64 ? value : static_cast<float>(value))) reject(value);
  }

  enum class Kind { Scale, ScaleByte, TensorScale, ZeroPoint, Finite };

  Kind kind;
  const char* name;
  Interval interval;
  bool float64;  // the precision that values are compared in
  const char* qtype = "";
};

Requirement positive(ScalarType precision);
Requirement finite(const char* name, ScalarType precision);

}  // namespace torchq
