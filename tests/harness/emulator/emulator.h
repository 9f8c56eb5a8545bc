// Runs CUDA kernel bodies on a CPU, one block at a time, for the sanitizers to watch.
//
// A block's threads are fibres, or with -DEMULATE_WITH_THREADS real threads. Each warp of fibres runs as far ahead as
// the barriers let it, in ascending or descending order, so that a missing barrier changes the result.
// Not modelled: inline PTX, partial warp masks, the real layout of fragments, and speed.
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
#include <stdexcept>
#include <thread>
#include <type_traits>
#include <vector>

#undef __shared__
#undef __global__
#undef __launch_bounds__
#define __shared__ static
#define __global__
#define __launch_bounds__(...)

namespace emulator {

constexpr int kLanes = 32, kMaxThreads = 1024, kBlockBarrier = kMaxThreads / kLanes;
inline bool descending = false;

inline void require(bool condition, const char* message) {
  if (!condition) std::fprintf(stderr, "emulator: %s\n", message), std::abort();
}

}  // namespace emulator

inline thread_local uint3 threadIdx, blockIdx;
inline dim3 gridDim;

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

struct Fibre {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(1 << 16);
  int waiting_at;  // a barrier, kReady or kDone
};
constexpr int kReady = -1, kDone = -2;
inline std::vector<Fibre> fibres;
inline ucontext_t scheduler;
inline const std::function<void()>* running;
inline int arrived[kBlockBarrier + 1];

// A get and a set, because ASan clears a whole stack's shadow at every swapcontext.
inline void switch_to(ucontext_t* from, ucontext_t* to) {
  volatile bool back = false;
  getcontext(from);
  if (!back) back = true, setcontext(to);
}

inline void wait_at(int barrier) {
  Fibre& me = fibres[threadIdx.x];
  me.waiting_at = barrier;
  if (++arrived[barrier] == (barrier == kBlockBarrier ? static_cast<int>(fibres.size()) : kLanes)) {
    arrived[barrier] = 0;
    for (Fibre& fibre : fibres) fibre.waiting_at = fibre.waiting_at == barrier ? kReady : fibre.waiting_at;
  }
  switch_to(&me.context, &scheduler);
}

inline bool run_warp(int warp) {
  bool ran = false;
  for (int i = 0; i < kLanes; ++i) {
    const unsigned thread = descending ? fibres.size() - 1 - (warp * kLanes + i) : warp * kLanes + i;
    if (fibres[thread].waiting_at != kReady) continue;
    threadIdx = {thread, 0, 0};
    switch_to(&scheduler, &fibres[thread].context);
    ran = true;
  }
  return ran;
}

inline void run_grid(int threads, const std::function<void()>& kernel) {
  fibres.resize(threads);
  running = &kernel;
  each_block([&] {
    for (Fibre& fibre : fibres) {
      getcontext(&fibre.context);
      fibre.context.uc_stack = {fibre.stack.data(), 0, fibre.stack.size()};
      fibre.context.uc_link = &scheduler;
      fibre.waiting_at = kReady;
      makecontext(&fibre.context, [] { (*running)(), fibres[threadIdx.x].waiting_at = kDone; }, 0);
    }
    for (bool ran = true; ran;) {
      ran = false;
      for (int warp = 0; warp < threads / kLanes; ++warp)
        while (run_warp(warp)) ran = true;
    }
    for (const Fibre& fibre : fibres) require(fibre.waiting_at == kDone, "not all threads reached a barrier");
  });
}

#endif

}  // namespace emulator

inline void __syncthreads() { emulator::wait_at(emulator::kBlockBarrier); }
inline void __syncwarp() { emulator::wait_at(threadIdx.x / emulator::kLanes); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  static T offered[emulator::kMaxThreads];
  emulator::require(mask == 0xffffffffu && lane >= 0 && lane < emulator::kLanes, "unsupported shuffle");
  offered[threadIdx.x] = value;
  __syncwarp();
  value = offered[threadIdx.x / emulator::kLanes * emulator::kLanes + lane];
  __syncwarp();
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x % emulator::kLanes ^ bits);
}

// A lane computes 4 rows x 2 columns: on purpose not the part of the tile that the kernels give it.
namespace nvcuda::wmma {

struct matrix_a; struct matrix_b; struct accumulator; struct row_major; struct col_major;
enum layout_t { mem_row_major };

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment {
  float at[4][std::is_same_v<Use, accumulator> ? 2 : 16];
};

inline int own_row(int i) { return threadIdx.x % 4 * 4 + i; }
inline int own_column(int j) { return threadIdx.x % emulator::kLanes / 4 * 2 + j; }

template <class T>
void require_aligned(const T* tile, unsigned stride) {
  emulator::require(reinterpret_cast<uintptr_t>(tile) % 32 == 0 && stride * sizeof(T) % 16 == 0, "misaligned wmma tile");
}

template <class Use, class T, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Layout>& to, const T* tile, unsigned stride) {
  require_aligned(tile, stride);
  constexpr bool left = std::is_same_v<Use, matrix_a>, along_rows = left == std::is_same_v<Layout, row_major>;
  for (int i = 0; i < (left ? 4 : 2); ++i) {
    const int own = left ? own_row(i) : own_column(i);
    for (int k = 0; k < 16; ++k) to.at[i][k] = static_cast<float>(tile[along_rows ? own * stride + k : k * stride + own]);
  }
}

template <class C>
void fill_fragment(C& total, float value) {
  for (auto& row : total.at) row[0] = row[1] = value;
}

template <class C, class A, class B>
__attribute__((no_sanitize("address", "undefined"))) void mma_sync(C& result, const A& a, const B& b, const C& start) {
  for (int i = 0; i < 4; ++i)
    for (int j = 0; j < 2; ++j) {
      float total = 0.f;
      for (int k = 0; k < 16; ++k) total += a.at[i][k] * b.at[j][k];
      result.at[i][j] = start.at[i][j] + total;
    }
}

template <class C>
void store_matrix_sync(float* tile, const C& total, unsigned stride, layout_t) {
  require_aligned(tile, stride);
  for (int i = 0; i < 4; ++i)
    for (int j = 0; j < 2; ++j) tile[own_row(i) * stride + own_column(j)] = total.at[i][j];
}

}  // namespace nvcuda::wmma

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, int threads, void*, Arguments... arguments) {
  emulator::require(grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536, "a grid that CUDA would refuse");
  gridDim = grid;
  emulator::run_grid(threads, [&] { kernel(arguments...); });
}
