// Where a window's patches lie: in the frames, and in the sorted rows.
#pragma once

#include "tiles.cuh"

static_assert(kPatches == kTile, "a window is one side of a product");

// When a warp moves a window, two lanes share each patch and take turns along it.
__device__ inline int own_patch() { return lane_index() / 2; }
__device__ inline int own_turn() { return lane_index() % 2; }

constexpr int kPatchRuns = kMaxValues / kPatchRun;
constexpr int kOwnRuns = kPatchRuns / 2;

// Frames are (clips, length, channels, H, W). Distances are in elements.
struct FramesShape {
  int clips, length, windows, values;
  int windows_across, patches_across;  // in a frame, and in a window
  int patch_width, window_width;
  int64_t patch_down, window_down;  // to the one below
  int64_t runs[kPatchRuns];         // from a patch's corner to each run of its values

  __device__ int64_t frame_size() const { return static_cast<int64_t>(windows) * kPatches * values; }
  // The corner of this lane's patch.
  __device__ int64_t offset(int clip, int time, int window) const {
    return (static_cast<int64_t>(clip) * length + time) * frame_size() + window / windows_across * window_down +
           window % windows_across * window_width + own_patch() / patches_across * patch_down +
           own_patch() % patches_across * patch_width;
  }
};

// The first value of a lane's run `i` in its patch.
__device__ inline int own_run(int i) { return (2 * i + own_turn()) * kPatchRun; }

// A lane's half of a patch, as it lies in the frames.
template <class X>
struct Pixels {
  Packed<X, kPatchRun> runs[kOwnRuns];

  __device__ void load(const X* corner, const FramesShape& shape) {
#pragma unroll
    for (int i = 0; i < kOwnRuns; ++i) {
      if (own_run(i) < shape.values) runs[i].load(corner + (own_turn() ? shape.runs[2 * i + 1] : shape.runs[2 * i]));
    }
  }

  __device__ float operator()(int run, int i) const {
    return std::is_same_v<X, uint8_t> ? runs[run][i] * (1.f / 128) - 1.f : runs[run][i];
  }
};

// Rounds `value(run, i)`, this lane's half of a patch, into a row of `values`.
template <class T, class Value>
__device__ inline void store_patch(T* row, int values, const Value& value) {
#pragma unroll
  for (int run = 0; run < kOwnRuns; ++run) {
    if (own_run(run) >= values) break;
    float rounded[kPatchRun];
#pragma unroll
    for (int i = 0; i < kPatchRun; ++i) rounded[i] = value(run, i);
    store_vector(row + own_run(run), rounded);
  }
}

// The two lanes of a patch copy neighbouring vectors, which fill whole 32-byte sectors.
template <class T>
__device__ inline void copy_patch(T* to, const T* from, int values) {
#pragma unroll
  for (int k = 0; k < kMaxValues; k += 2 * kWidest<T>) {
    const int own = k + own_turn() * kWidest<T>;
    if (k < values) copy_bytes<16>(to + own, from + own);
  }
}

// Sorted patches are laid out (clips, length, windows, parts, paths, slots, values).
struct RowsShape {
  int clips, length, windows, paths, slots, values;

  // Counts through all clips and frames.
  __device__ int64_t window(int clip, int time, int within) const {
    return (static_cast<int64_t>(clip) * length + time) * windows + within;
  }
  __device__ int64_t offset(int64_t window, int slot, int path = 0) const {
    const int in_part = slot & (slots - 1);  // slots divides 16
    return (window * kPatches * paths + (slot - in_part) * paths + path * slots + in_part) * values;
  }
};

// The sorted patches of `count` windows that lie `apart`, one below the other, as a source for `prefetch`.
template <class T>
struct SortedPatches {
  const T* data;
  RowsShape shape;
  int64_t first_window;
  int apart, rows, columns;

  __device__ SortedPatches(const T* data, RowsShape shape, int64_t first_window, int count, int apart)
      : data(data),
        shape(shape),
        first_window(first_window),
        apart(apart),
        rows(count * kPatches),
        columns(shape.values) {}
  __device__ const T* row(unsigned index) const {
    return data + shape.offset(first_window + index / kPatches * apart, index % kPatches);
  }
};
