// Tiles in shared memory, and their prefetch from matrices in global memory.
#pragma once

#include "lanes.cuh"

// Rows are padded by 16 bytes, so that the eight which ldmatrix reads together fall in different banks.
template <class T, int Rows, int Columns, int Padding = kWidest<T>>
struct alignas(16) Tile {
  static constexpr int kStride = Columns + Padding;
  T at[Rows][kStride];
};

template <class T>
struct Matrix {
  T* data;
  int rows, columns;

  __device__ T* row(unsigned index) const {
    return data + static_cast<uint64_t>(index) * static_cast<unsigned>(columns);
  }
  // Matrix `index` of a batch that starts with this one.
  __device__ Matrix operator[](int64_t index) const { return {data + index * rows * columns, rows, columns}; }
};

// A block of `Threads` starts to fill the first `count` rows of a tile, with zeros past the edges of `from`, which has
// the `rows`, `columns` and `row` of a Matrix.
template <int Threads, class T, int Rows, int Columns, int Padding, class Source>
__device__ inline void prefetch(Tile<T, Rows, Columns, Padding>& to, const Source& from, int first_row,
                                int first_column, int count = Rows) {
  constexpr int kAcross = Columns / kWidest<T>;
  constexpr bool kWholeRows = Threads % kAcross == 0;  // then a thread stays in one column
  const unsigned thread = threadIdx.x % Threads;       // the compiler can then drop the checks that always pass
#pragma unroll
  for (int i = 0; i < ceil_div(Rows * kAcross, Threads); ++i) {
    const unsigned index = thread + i * Threads;
    const int row = kWholeRows ? thread / kAcross + i * (Threads / kAcross) : index / kAcross;
    const int column = (kWholeRows ? thread : index) % kAcross * kWidest<T>;
    const bool live = first_row + row < from.rows && first_column + column < from.columns;
    copy_async(to.at[0] + row * to.kStride + column, from.row(first_row + row) + (first_column + column), live,
               row < smaller(count, Rows));
  }
}

// A warp starts to copy up to `count` values, a multiple of 4.
template <int N>
__device__ inline void prefetch_values(float (&to)[N], const float* from, int count = N) {
  static_assert(N <= kWarp * kWidest<float>);
  const int first = lane_index() * kWidest<float>;
  if (first < smaller(count, N)) copy_async(&to[first], from + first, true);
}

// Waits for every copy that the block has started.
__device__ inline void finish_copies() {
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
}

// Keeps the copies of the next Stages - 1 steps in flight. `fill(stage, step)` starts those of one step.
// Copies that were started before it arrive with the first step.
template <class Stage, int Stages, class Fill>
class Pipeline {
 public:
  __device__ Pipeline(Stage (&stages)[Stages], int steps, Fill fill) : stages_(stages), steps_(steps), fill_(fill) {
#pragma unroll 1
    for (int i = 0; i < Stages - 1; ++i) start();
  }

  // The next step's data, good until the next call. This is a barrier, so the whole block must call it.
  __device__ const Stage& next() {
    wait_for_copies<Stages - 2>();
    __syncthreads();
    start();  // into the last step's stage, which the barrier has freed
    return stages_[started_ % Stages];
  }

 private:
  __device__ void start() {
    if (started_ < steps_) fill_(stages_[started_ % Stages], started_);
    commit_copies();  // even an empty group, since the wait counts groups
    ++started_;
  }

  Stage* stages_;
  unsigned steps_, started_ = 0;
  Fill fill_;
};
