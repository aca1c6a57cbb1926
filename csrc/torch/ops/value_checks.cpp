#include "torch/ops/value_checks.h"

#include <cmath>
#include <iomanip>
#include <sstream>

#include "core/scales.h"

namespace torchq {
namespace {

Interval positive_values(bool float64) {
  if (float64) return {Limits<double>::kSmallest, Limits<double>::kLargest};
  return {Limits<float>::kSmallest, Limits<float>::kLargest};
}

}  // namespace

Requirement positive(ScalarType precision) {
  const bool float64 = precision == at::kDouble;
  return {Requirement::Kind::Scale, "scale", positive_values(float64), float64};
}

Requirement finite(const char* name, ScalarType precision) {
  const bool float64 = precision == at::kDouble;
  const double largest = positive_values(float64).high;
  return {Requirement::Kind::Finite, name, {-largest, largest}, float64};
}

Requirement Requirement::of_scale(const QType& qtype, ScalarType precision) {
  if (!qtype.is_block_format()) return positive(precision);
  const Interval bytes = qtype.scaling == Scaling::Float8 ? Interval{1, 0x7e} : Interval{0, 254};
  return {Kind::ScaleByte, "scale", bytes, false};
}

Requirement Requirement::of_tensor_scale(ScalarType precision) {
  const bool float64 = precision == at::kDouble;
  const double least = float64 ? kLeastTensorScale<double> : kLeastTensorScale<float>;
  return {Kind::TensorScale, "tensor_scale", {least, positive_values(float64).high}, float64};
}

std::optional<Requirement> Requirement::of_zero_point(const QType& qtype, ScalarType given) {
  if (qtype.bits % 8 == 0 && qtype.is_integer() && given == storage_of(qtype)) return {};
  // A floating zero point is rounded and clamped.
  const Interval codes = !qtype.is_integer() ? Interval{0, 0}
                         : is_real(given)    ? Interval{-INFINITY, INFINITY}
                                             : Interval{1.0 * qtype.qmin(), 1.0 * qtype.qmax()};
  return {{Kind::ZeroPoint, "zero_point", codes, qtype.bits > 16, qtype.name}};
}

void Requirement::reject(double value, Axis index) const {
  const char* precision = float64 ? "float64" : "float32";
  std::ostringstream text;
  text << std::setprecision(kind == Kind::ZeroPoint ? 17 : 7) << "torchq: " << name << " must be ";
  if (kind == Kind::Scale) text << "positive and finite in " << precision;
  if (kind == Kind::ScaleByte) text << "positive and finite";
  if (kind == Kind::TensorScale) text << "finite and at least " << interval.low;
  if (kind == Kind::Finite) text << "finite in " << precision;
  if (kind == Kind::ZeroPoint) {
    const QType& type = qtype_named(qtype);
    text << (type.is_integer() ? c10::str("in [", type.qmin(), ", ", type.qmax(), "]") : "0")
         << " for " << qtype;
  }
  text << ", but got " << (kind == Kind::ScaleByte ? "the byte " : "") << value;
  if (index) text << " at flat index " << *index;
  TORCH_CHECK(false, text.str());
}

}  // namespace torchq
