// The leaves between one code a byte and packed storage.
#pragma once

#include "torch/ops/leaves/operands.h"

namespace torchq::leaves {

template <class Backend>
void run_pack(bool unpacks, const QType& qtype, const Tensor& packed, const Tensor& codes) {
  if (codes.numel() == 0) return;
  const auto bytes = [](const Tensor& tensor) {
    return static_cast<uint8_t*>(array_of(tensor).data);
  };
  Backend::pack(codes.device(),
                {unpacks, qtype, packing_of(codes.sizes()), bytes(packed), bytes(codes)});
}

template <class Backend>
Tensor pack(const Tensor& codes, std::string_view name) {
  const QType& qtype = qtype_named(name);
  check_pack(codes, qtype);
  Tensor packed = empty_packed<Backend>(codes, qtype);
  run_pack<Backend>(false, qtype, packed, contiguous<Backend>(codes));
  return packed;
}

template <class Backend>
Tensor unpack(const Tensor& packed, std::string_view name, c10::SymIntArrayRef size) {
  const QType& qtype = qtype_named(name);
  check_packed(packed, qtype, size);
  Tensor codes = empty<Backend>(C10_AS_INTARRAYREF_SLOW(size), storage_of(qtype), packed);
  run_pack<Backend>(true, qtype, contiguous<Backend>(packed), codes);
  return codes;
}

}  // namespace torchq::leaves
