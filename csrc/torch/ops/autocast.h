// Autocast gives a layer's x, and so its result, the dtype that it would give torch's own layer.
#pragma once

#include <ATen/autocast_mode.h>

namespace torchq {

template <at::DeviceType device, auto function>
struct Autocast;

template <at::DeviceType device, class... Rest, at::Tensor (*function)(const at::Tensor&, Rest...)>
struct Autocast<device, function> {
  static at::Tensor call(const at::Tensor& x, Rest... rest) {
    const c10::impl::ExcludeDispatchKeyGuard beneath(
        at::autocast::get_autocast_dispatch_key_from_device_type(device));
    return function(at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), x, device),
                    rest...);
  }
};

#define TORCHQ_AUTOCAST(device, function) TORCH_FN((::torchq::Autocast<device, &function>::call))

}  // namespace torchq
