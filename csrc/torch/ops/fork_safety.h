// A function-local static is initialized under a lock. If the process forks at that moment, the
// child waits on that lock for ever. So torchq has none that is initialized after it has loaded.
#pragma once

#include <c10/core/DispatchKeySet.h>

namespace torchq {
namespace {

// torch's inline dispatch code has such a static, of which each object file gets its own copy. A
// file that calls the dispatcher includes this header, and so initializes its copy as it loads.
[[maybe_unused]] const int kDispatchTableIsReady =
    c10::DispatchKeySet(c10::DispatchKey::CPU).getDispatchTableIndexForDispatchKeySet();

}  // namespace
}  // namespace torchq
