#include "torch/ops/types.h"

#include "core/k_quants.h"
#include "core/rotated.h"

namespace torchq {

namespace {

// With their lengths known, most names that differ are told apart without reading them.
constexpr auto kQTypeNames = [] {
  std::array<std::string_view, std::size(kQTypes)> names;
  for (size_t i = 0; i < names.size(); ++i) names[i] = kQTypes[i].name;
  return names;
}();

const QType* matrix_only_type_named(std::string_view name) {
  const auto find = [&](const auto& types) {
    const auto* found = std::ranges::find(types, name, &QType::name);
    return found == std::end(types) ? nullptr : found;
  };
  if (name.starts_with('r')) return find(kRotatedTypes);
  return name.starts_with('q') || name.starts_with("iq") ? find(kKQuants) : nullptr;
}

}  // namespace

const QType& matrix_qtype_named(std::string_view name) {
  const QType* special = matrix_only_type_named(name);
  return special ? *special : qtype_named(name);
}

const QType& qtype_named(std::string_view name) {
  for (size_t i = 0; i < kQTypeNames.size(); ++i) {
    if (name == kQTypeNames[i]) return kQTypes[i];
  }
  if (name == kNarrowInt8.name) return kNarrowInt8;
  if (name == kTensorScale.name) return kTensorScale;
  TORCH_CHECK(!matrix_only_type_named(name), "torchq: ", name,
              " is for the weights of linear layers and tables, which torchq.quantize_model makes");
  TORCH_CHECK(false, "torchq: unknown qtype '", name,
              "'; expected int2 to int8, uint2 to uint8, int16, uint16, int32, ",
              qtype_names(false));
}

std::string qtype_names(bool block_formats) {
  std::vector<std::string> names;
  for (const QType& qtype : kQTypes) {
    if (!qtype.is_integer() && qtype.is_block_format() == block_formats)
      names.push_back(qtype.name);
  }
  return c10::Join(", ", names);
}

const QType& qtype_held_in(ScalarType codes) {
  const ScalarType storage = is_real(codes) ? at::kInt : codes;
  for (const QType& qtype : kQTypes) {
    if (qtype.bits % 8 == 0 && storage_of(qtype) == storage) return qtype;
  }
  TORCH_CHECK(false,
              "torchq: q must be int8, uint8, int16, uint16, int32, float8_e4m3fn, float8_e5m2 or "
              "floating, but got ",
              dtype_name(codes));
}

bool holds_codes(ScalarType dtype, const QType& qtype) {
  if (!qtype.is_integer()) {
    if (is_real(dtype)) return qtype.codec == Codec::Minifloat || c10::elementSize(dtype) >= 4;
    return dtype == storage_of(qtype) || dtype == at::kByte;
  }
  const auto within = [&](int64_t low, int64_t high) {
    return low <= qtype.qmin() && qtype.qmax() <= high;
  };
  switch (dtype) {
    case at::kBFloat16:
      return within(-(1 << 8), 1 << 8);
    case at::kHalf:
      return within(-(1 << 11), 1 << 11);
    case at::kFloat:
      return within(-(1 << 24), 1 << 24);
    case at::kChar:
      return within(INT8_MIN, INT8_MAX);
    case at::kByte:
      return within(0, UINT8_MAX);
    case at::kShort:
      return within(INT16_MIN, INT16_MAX);
    case at::kUInt16:
      return within(0, UINT16_MAX);
    default:
      return dtype == at::kInt || dtype == at::kLong || dtype == at::kDouble;
  }
}

ScalarType floating_codes(ScalarType input, const QType& qtype) {
  return input == at::kDouble || !holds_codes(at::kFloat, qtype) ? at::kDouble : at::kFloat;
}

std::string dtype_name(ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

}  // namespace torchq
