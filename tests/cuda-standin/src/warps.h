// Runs a CUDA kernel's source on the host, with the semantics of warps. It needs no CUDA header.
//
// Each lane is a fiber that runs until it reaches one of the warp's intrinsics. All 32 must reach
// the same one. In between they run one after another, forwards in one warp and backwards in the
// next, so a missing `__syncwarp` gives a wrong result. Blocks run in a scattered order.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <numeric>

#ifndef __VECTOR_TYPES_H__
struct uint3 {
  unsigned x, y, z;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
#endif

#undef __global__
#undef __device__
#undef __shared__
#undef __launch_bounds__
#define __global__
#define __device__
#define __shared__ static thread_local
#define __launch_bounds__(...)

namespace {
thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;
}

namespace standin {
namespace {

class Lanes {
 public:
  static constexpr int kCount = 32;

  static Lanes& of_this_thread() {
    static thread_local const std::unique_ptr<Lanes> lanes(new Lanes);
    return *lanes;
  }

  void run(unsigned first_thread, bool backwards, const std::function<void()>& kernel) {
    kernel_ = &kernel;
    do {
      for (int turn = 0; turn < kCount; ++turn) {
        lane_ = backwards ? kCount - 1 - turn : turn;
        threadIdx.x = first_thread + lane_;
        fibers_[lane_].is_started ? pass(scheduler_, fibers_[lane_].place) : start();
      }
      for (int lane = 0; lane < kCount; ++lane) {
        if (fibers_[lane].line != fibers_[0].line) fail("the lanes of a warp have diverged", lane);
        shared_[lane] = fibers_[lane].offered;
      }
    } while (fibers_[0].line != kEnded);
  }

  // Waits for the other lanes at this line, and returns what each has offered.
  const uint32_t* meet(unsigned mask, uint32_t value, int line) {
    fibers_[lane_].offered = value, fibers_[lane_].line = line;
    if (~mask) fail("only whole warps can meet here", lane_);
    pass(fibers_[lane_].place, scheduler_);
    return shared_;
  }

 private:
  static constexpr int kEnded = -1, kStackBytes = 1 << 18;
  using Place = void* [5];

  struct Fiber {
    Place place;
    bool is_started = false;
    int line;
    uint32_t offered;
    std::unique_ptr<char[]> stack{new char[kStackBytes]};
  };

  [[noreturn]] void fail(const char* what, int lane) const {
    fprintf(stderr, "cuda-standin: %s, at lines %d and %d\n", what, fibers_[0].line,
            fibers_[lane].line);
    abort();
  }

  // swapcontext makes a system call, so it only starts each fiber.
  __attribute__((noipa, no_sanitize("address", "undefined"))) static void jump(Place to) {
    __builtin_longjmp(to, 1);
  }
  __attribute__((noipa, no_sanitize("address", "undefined"))) static void pass(Place from,
                                                                                  Place to) {
    if (!__builtin_setjmp(from)) jump(to);
  }
  __attribute__((noipa, no_sanitize("address", "undefined"))) void start() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fibers_[lane_].stack.get(), 0, kStackBytes};
    makecontext(&context, serve, 0);
    fibers_[lane_].is_started = true;
    if (!__builtin_setjmp(scheduler_)) setcontext(&context);
  }

  static void serve() {
    for (Lanes& lanes = of_this_thread();;) (*lanes.kernel_)(), lanes.meet(~0u, 0, kEnded);
  }

  Fiber fibers_[kCount];
  Place scheduler_;
  uint32_t shared_[kCount];
  const std::function<void()>* kernel_;
  int lane_;
};

// A block's warps run one after another, so a kernel cannot use `__syncthreads`.
inline void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  gridDim.x = blocks, blockDim.x = threads;
  static thread_local unsigned warps = 0;
  uint64_t stride = blocks * 5 / 8 + 1;
  while (std::gcd(stride, blocks) != 1) ++stride;
  for (unsigned turn = 1; turn <= blocks; ++turn) {
    blockIdx.x = turn * stride % blocks;
    for (unsigned first = threads; first;) {
      Lanes::of_this_thread().run(first -= Lanes::kCount, ++warps % 2, kernel);
    }
  }
}

}  // namespace
}  // namespace standin

namespace {

inline uint32_t __shfl_sync(unsigned mask, uint32_t x, int from, int line = __builtin_LINE()) {
  return standin::Lanes::of_this_thread().meet(mask, x, line)[from % 32];
}

inline uint32_t __shfl_xor_sync(unsigned mask, uint32_t x, int bits, int line = __builtin_LINE()) {
  return __shfl_sync(mask, x, threadIdx.x % 32 ^ bits, line);
}

inline uint32_t __shfl_up_sync(unsigned mask, uint32_t x, unsigned by,
                               int line = __builtin_LINE()) {
  return __shfl_sync(mask, x, threadIdx.x % 32 - (threadIdx.x % 32 < by ? 0 : by), line);
}

inline uint32_t __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const uint32_t* votes = standin::Lanes::of_this_thread().meet(mask, vote, line);
  uint32_t bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}

inline bool __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return __ballot_sync(mask, vote, line);
}

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  __shfl_sync(mask, 0, 0, line);
}
inline void __threadfence() {}
inline uint32_t atomicAdd(uint32_t* at, uint32_t x) { return (*at += x) - x; }
inline void atomicOr(uint32_t* at, uint32_t x) { *at |= x; }

}  // namespace
