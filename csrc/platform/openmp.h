// Lets a forked child have threads, where the host's are those of GNU OpenMP.
//
// That runtime keeps a pool for each thread that starts a parallel region. A child inherits the
// pool without its threads, and would hang in its first region. So the thread that forks ends its
// own pool first, and each process starts another when it needs one. Other threads' pools carry on.
// LLVM's runtime, which torch has on macOS, does all of that itself.
#pragma once

#include "core/portability.h"

namespace torchq::cpu {

// Tells that this thread has finished a region on several threads, so its pool can be ended.
TORCHQ_EXPORT void note_pool_is_alive();

}  // namespace torchq::cpu
