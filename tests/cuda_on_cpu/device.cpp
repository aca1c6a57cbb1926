// A GPU's threads, as coroutines.
#include "device.h"

#include <ucontext.h>

#include <stdexcept>
#include <vector>

thread_local uint3 threadIdx, blockIdx;

namespace {

constexpr int kWarp = 32, kMaxThreads = 1024;

enum class State { Ready, InExchange, AtBarrier, Done };

struct Thread {
  ucontext_t context;
  State state;
  uint64_t offered, received;
  int distance;
  char stack[1 << 16];
};

thread_local std::vector<Thread> pool;
thread_local ucontext_t scheduler;
thread_local const std::function<void()>* current_kernel;

void pause_in(State state) {
  pool[threadIdx.x].state = state;
  swapcontext(&pool[threadIdx.x].context, &scheduler);
}

void serve() {
  for (;;) {
    (*current_kernel)();
    pause_in(State::Done);
  }
}

// Runs a warp up to a barrier or its end. Its threads must all reach the same one.
State advance(Thread* warp) {
  for (;;) {
    // Last lane first, to show up a kernel that relies on the order.
    for (int lane = kWarp - 1; lane >= 0; --lane) {
      threadIdx.x = warp + lane - pool.data();
      swapcontext(&scheduler, &warp[lane].context);
    }
    for (int lane = 0; lane < kWarp; ++lane) {
      if (warp[lane].state != warp->state) throw std::logic_error("a warp's threads diverged");
      warp[lane].received = warp[lane ^ warp[lane].distance].offered;
    }
    if (warp->state != State::InExchange) return warp->state;
  }
}

}  // namespace

uint64_t exchange_in_warp(uint64_t value, int distance) {
  Thread& self = pool[threadIdx.x];
  self.offered = value;
  self.distance = distance;
  pause_in(State::InExchange);
  return self.received;
}

void __syncthreads() { pause_in(State::AtBarrier); }

void run_grid(int64_t thread_blocks, int threads, const std::function<void()>& kernel) {
  if (thread_blocks < 1 || thread_blocks > INT32_MAX || threads < kWarp || threads > kMaxThreads ||
      threads % kWarp) {
    throw std::logic_error("invalid launch configuration");
  }
  if (pool.empty()) {
    pool.resize(kMaxThreads);
    for (Thread& thread : pool) {
      getcontext(&thread.context);
      thread.context.uc_stack = {thread.stack, 0, sizeof(thread.stack)};
      makecontext(&thread.context, serve, 0);
    }
  }
  current_kernel = &kernel;
  for (blockIdx.x = 0; blockIdx.x < thread_blocks; ++blockIdx.x) {
    for (State state = State::Ready; state != State::Done;) {
      state = advance(pool.data());
      for (int first = kWarp; first < threads; first += kWarp) {
        if (advance(&pool[first]) != state) throw std::logic_error("a warp missed a barrier");
      }
    }
  }
}
