#include "torch/cpu/allocators.h"

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include "platform/recycling.h"
#include "platform/resident.h"
#include "platform/threads.h"

namespace torchq::cpu {
namespace {

class PlainAllocator : public c10::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const final {
    default_copy_data(to, from, bytes);
  }
};

class OutputAllocator final : public PlainAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::Allocator* torchs = c10::GetCPUAllocator();
    const bool recycles = bytes >= kLeastRecycled && torchs == c10::GetDefaultCPUAllocator();
    void* data = recycles ? allocate_recycled(bytes) : nullptr;
    if (!data) return torchs->allocate(bytes);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, release, at::kCPU};
  }

  static void release(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    recycle(data);
  }
};

class ResidentAllocator final : public PlainAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    const ResidentBlock block = allocate_resident(bytes);
    if (!block.data) return c10::GetCPUAllocator()->allocate(bytes);
    c10::profiledCPUMemoryReporter().New(block.data, block.bytes);
    return {block.data, new ResidentBlock(block), release, at::kCPU};
  }

  static void release(void* context) {
    const std::unique_ptr<ResidentBlock> block(static_cast<ResidentBlock*>(context));
    c10::profiledCPUMemoryReporter().Delete(block->data);
    free_resident(*block);
  }
};

// Never destroyed, because tensors can outlive this library's statics.
c10::Allocator* const for_outputs = new OutputAllocator;
c10::Allocator* const for_residents = new ResidentAllocator;

at::Tensor resident_copy(const at::Tensor& tensor) {
  const at::Tensor copy = at::detail::empty_generic(
      tensor.sizes(), for_residents, c10::DispatchKeySet(c10::DispatchKey::CPU),
      tensor.scalar_type(), at::MemoryFormat::Contiguous);
  if (!tensor.is_contiguous() || tensor.numel() == 0) return copy.copy_(tensor);
  const auto from = static_cast<const char*>(tensor.const_data_ptr());
  const auto to = static_cast<char*>(copy.mutable_data_ptr());
  parallel_for(tensor.nbytes(), tensor.nbytes(),
               [&](int64_t begin, int64_t end) { memcpy(to + begin, from + begin, end - begin); });
  return copy;
}

at::Tensor plain_copy(const at::Tensor& tensor) {
  return tensor.clone(at::MemoryFormat::Contiguous);
}

TORCH_LIBRARY_IMPL(torchq, CPU, m) { m.impl("_resident_copy", resident_copy); }
TORCH_LIBRARY_IMPL(torchq, CompositeExplicitAutograd, m) { m.impl("_resident_copy", plain_copy); }

}  // namespace

c10::Allocator& output_allocator() { return *for_outputs; }
c10::Allocator& resident_allocator() { return *for_residents; }

}  // namespace torchq::cpu
