// Runs CUDA kernel bodies on a CPU, one block at a time, for the sanitizers to watch.
//
// A block's threads are fibres, or with -DEMULATE_WITH_THREADS real threads. Each warp of fibres runs as far ahead as
// the barriers let it, in ascending or descending order, so that a missing barrier changes the result.
// Not modelled: partial warp masks, blocks that run at once, and speed. Every exchange between lanes is also a barrier
// for their warp, which it need not be on a GPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <ucontext.h>

#include <barrier>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <span>
#include <stdexcept>
#include <thread>
#include <type_traits>
#include <vector>

#include "call.h"
#include "grid.h"

#undef __shared__
#undef __global__
#undef __launch_bounds__
#undef __forceinline__
#define __shared__ static
#define __global__
#define __launch_bounds__(...)
#define __forceinline__ inline

// For the emulator's own busiest code, which touches none of a kernel's memory.
#define UNWATCHED __attribute__((no_sanitize("address", "undefined", "bounds-strict", "thread")))

namespace emulator {

constexpr int kLanes = 32, kMaxThreads = 512, kBlockBarrier = kMaxThreads / kLanes;
inline bool descending = false;

inline void require(bool condition, const char* message) {
  if (!condition) std::fprintf(stderr, "emulator: %s\n", message), std::abort();
}

}  // namespace emulator

inline thread_local uint3 threadIdx, blockIdx;
inline dim3 gridDim, blockDim;

namespace emulator {

inline void each_block(const std::function<void()>& body) {
  for (unsigned z = 0; z < gridDim.z; ++z)
    for (unsigned y = 0; y < gridDim.y; ++y)
      for (unsigned x = 0; x < gridDim.x; ++x) blockIdx = {x, y, z}, body();
}

#ifdef EMULATE_WITH_THREADS

inline std::deque<std::barrier<>> barriers;
inline void wait_at(int barrier) { barriers[barrier].arrive_and_wait(); }

inline void run_grid(int threads, const std::function<void()>& kernel) {
  barriers.clear();
  for (int i = 0; i <= kBlockBarrier; ++i) barriers.emplace_back(i == kBlockBarrier ? threads : kLanes);
  std::barrier<> block_done(threads);
  std::vector<std::jthread> pool;
  for (unsigned thread = 0; thread < static_cast<unsigned>(threads); ++thread) {
    pool.emplace_back([&, thread] {
      threadIdx = {thread, 0, 0};
      each_block([&] { kernel(), block_done.arrive_and_wait(); });
    });
  }
}

#else

using Registers = void* [5];

struct Fibre {
  ucontext_t start;
  Registers registers;
  bool started;
  int waiting_at;  // a barrier, kReady or kDone
  std::vector<char> stack = std::vector<char>(1 << 16);
};
constexpr int kReady = -1, kDone = -2;
inline Fibre fibres[kMaxThreads];
inline Registers scheduler;
inline const std::function<void()>* running;
inline int arrived[kBlockBarrier + 1];

// Not swapcontext, which makes a system call, and at which ASan clears a whole stack's shadow.
UNWATCHED __attribute__((noipa)) inline void resume(Registers& registers) { __builtin_longjmp(registers, 1); }

UNWATCHED __attribute__((noipa)) inline void leave(Fibre& fibre) {
  if (!__builtin_setjmp(fibre.registers)) resume(scheduler);
}

UNWATCHED __attribute__((noipa)) inline void enter(Fibre& fibre) {
  if (__builtin_setjmp(scheduler)) return;
  if (fibre.started) resume(fibre.registers);
  fibre.started = true;
  setcontext(&fibre.start);
}

UNWATCHED inline void wait_at(int barrier) {
  Fibre& me = fibres[threadIdx.x];
  me.waiting_at = barrier;
  const int first = barrier == kBlockBarrier ? 0 : barrier * kLanes;
  const int count = barrier == kBlockBarrier ? blockDim.x : kLanes;
  if (++arrived[barrier] == count) {
    arrived[barrier] = 0;
    for (int thread = first; thread < first + count; ++thread) fibres[thread].waiting_at = kReady;
  }
  leave(me);
}

UNWATCHED inline bool run_warp(int warp) {
  bool ran = false;
  for (int i = 0; i < kLanes; ++i) {
    const unsigned thread = descending ? blockDim.x - 1 - (warp * kLanes + i) : warp * kLanes + i;
    if (fibres[thread].waiting_at != kReady) continue;
    threadIdx.x = thread;
    enter(fibres[thread]);
    ran = true;
  }
  return ran;
}

inline void run_fibre() {
  (*running)();
  fibres[threadIdx.x].waiting_at = kDone;
  resume(scheduler);
}

inline void run_grid(int threads, const std::function<void()>& kernel) {
  const std::span block(fibres, threads);
  running = &kernel;
  each_block([&] {
    for (Fibre& fibre : block) {
      getcontext(&fibre.start);
      fibre.start.uc_stack = {fibre.stack.data(), 0, fibre.stack.size()};
      fibre.started = false;
      fibre.waiting_at = kReady;
      makecontext(&fibre.start, run_fibre, 0);
    }
    for (bool ran = true; ran;) {
      ran = false;
      for (int warp = 0; warp < threads / kLanes; ++warp)
        while (run_warp(warp)) ran = true;
    }
    for (const Fibre& fibre : block) require(fibre.waiting_at == kDone, "not all threads reached a barrier");
  });
}

#endif

}  // namespace emulator

inline void __syncthreads() { emulator::wait_at(emulator::kBlockBarrier); }
inline void __syncwarp() { emulator::wait_at(threadIdx.x / emulator::kLanes); }

namespace emulator {

inline int lane() { return threadIdx.x % kLanes; }

// Offers a value to the warp, and returns those of its 32 lanes. Two sets of slots take turns, so one barrier is
// enough.
template <class T>
UNWATCHED const T* exchange(const T& value) {
  static T offered[2][kMaxThreads];
  static bool turns[kMaxThreads];
  T* slots = offered[turns[threadIdx.x] ^= true];
  slots[threadIdx.x] = value;
  __syncwarp();
  return slots + threadIdx.x / kLanes * kLanes;
}

// A cp.async that has not yet been waited for.
struct Copy {
  void* to;
  char bytes[16];
  int group;
};

struct Copies {
  std::deque<Copy> pending;
  int groups = 0;
};
inline Copies copies[kMaxThreads];

constexpr int kPoison = 0xff;  // NaN in every floating-point type
inline std::span<char> shared;
inline std::vector<Grid> grids;  // of the launches so far

}  // namespace emulator

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  emulator::require(mask == 0xffffffffu && lane >= 0 && lane < emulator::kLanes, "unsupported shuffle");
  return emulator::exchange(value)[lane];
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, emulator::lane() ^ bits);
}

// Dynamic shared memory is an allocation of exactly its size, which each block finds full of NaN.
template <auto Kernel, class... Arguments>
void launch(Stream, Grid grid, Arguments... arguments) {
  using namespace emulator;
  const dim3 blocks = grid.blocks;
  require(blocks.x && blocks.y && blocks.z && blocks.y < 65536 && blocks.z < 65536, "a grid that CUDA would refuse");
  require(grid.threads > 0 && grid.threads % kLanes == 0 && grid.threads <= kMaxThreads, "an unsupported block");
  grids.push_back(grid);
  gridDim = blocks;
  blockDim = dim3(grid.threads);
  std::vector<char> memory(grid.shared_bytes);
  shared = memory;
  run_grid(grid.threads, [&] {
    if (threadIdx.x == 0 && !shared.empty()) std::memset(shared.data(), kPoison, shared.size());
    __syncthreads();
    Kernel(arguments...);
    require(copies[threadIdx.x].pending.empty(), "a thread ended with a copy in flight");
  });
}
