// CAP's forward pass: a warp loads one window of 16 patches, scores and ranks them, and writes them in order.
#pragma once

#include "tiles.cuh"

constexpr int kMaxValues = 64;  // in a patch
constexpr int kPixelSide = 4;   // of a patch in pixels, and of a window in patches

// Sorted patches are laid out (clips, length, windows, parts, paths, slots, values).
struct RowsShape {
  int64_t clips, length;
  int windows, paths, slots, values;

  __host__ __device__ int64_t all_windows() const { return clips * length * windows; }
  __device__ int64_t offset(int64_t window, int slot, int path = 0) const {
    return (window * kTile * paths + (slot / slots * paths + path) * slots + slot % slots) * values;
  }
};

// `frame_width` is 0 for patches that are already embedded, which lie one after another.
template <class T>
__device__ inline void load_window(T* patches, const T* frames, int64_t window, RowsShape shape, int frame_width) {
  constexpr int kStride = stride_for<T>(kMaxValues), kSide = kPixelSide * kPixelSide;
  const int vectors = shape.values / kVector;
  if (frame_width == 0) {
    for (int i = lane_index(); i < kTile * vectors; i += kWarp) {
      copy_vector(patches + i / vectors * kStride + i % vectors * kVector,
                  frames + window * kTile * shape.values + i * kVector);
    }
    return;
  }
  const int across = frame_width / kSide, within = window % shape.windows;
  const int64_t plane = static_cast<int64_t>(shape.windows) * kSide * kSide;
  const T* corner = frames + (window - within) * kTile * shape.values +
                    static_cast<int64_t>(within / across) * kSide * frame_width + within % across * kSide;
  const int y = tile_row(), x = tile_column();
#pragma unroll
  for (int channel = 0; channel < kMaxValues / kSide; ++channel) {
    if (channel * kSide >= shape.values) break;
    Pack<T> pixels;  // one line of each of two neighbouring patches
    copy_vector(pixels.at, corner + channel * plane + y * frame_width + x);
    T* line = patches + (y / kPixelSide * kPixelSide + x / kPixelSide) * kStride + channel * kSide +
              y % kPixelSide * kPixelSide;
    copy_vector<kPixelSide>(line, pixels.at);
    copy_vector<kPixelSide>(line + kStride, pixels.at + kPixelSide);
  }
}

// A patch's place in a stable descending sort with NaN first. Its two lanes each count half of the others.
__device__ inline int rank_of(float score) {
  const int me = tile_row();
  int ahead = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const int other = tile_column() + i;
    const float theirs = __shfl_sync(kAllLanes, score, 2 * other);
    const bool mine_nan = score != score, theirs_nan = theirs != theirs;
    const bool tied = theirs == score || (mine_nan && theirs_nan);
    ahead += theirs > score || (theirs_nan && !mine_nan) || (tied && other < me);
  }
  return ahead + __shfl_xor_sync(kAllLanes, ahead, 1);
}

template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    partition_kernel(const T* __restrict__ frames, const T* __restrict__ weight, const float* __restrict__ bias,
                     const float* __restrict__ summary, T* __restrict__ rows, int64_t* __restrict__ order,
                     float* __restrict__ scores, RowsShape shape, int hidden, int frame_width) {
  constexpr int kStride = stride_for<T>(kMaxValues);
  alignas(32) __shared__ T all_patches[kWarps][kTile * kStride];
  alignas(32) __shared__ float scratch[kWarps][kTile * kScratchStride];
  const int64_t window = static_cast<int64_t>(blockIdx.x) * kWarps + warp_index();
  if (window >= shape.all_windows()) return;
  T* patches = all_patches[warp_index()];
  load_window(patches, frames, window, shape, frame_width);
  __syncwarp();

  const int64_t clip = window / (shape.length * shape.windows);
  summary += (clip * shape.windows + window % shape.windows) * hidden;
  float score = 0.f;
  for (int unit = 0; unit < hidden; unit += kTile) {
    Product<T> product;
    for (int k = 0; k < shape.values; k += kTile) {
      product.template add<kPlain, kTransposed>(patches + k, kStride, weight + unit * shape.values + k, shape.values);
    }
    float activation[kVector], shift[kVector], compared[kVector];
    unpack(activation, product, scratch[warp_index()]);
    load_vector(shift, bias + unit + tile_column());
    load_vector(compared, summary + unit + tile_column());
#pragma unroll
    for (int i = 0; i < kVector; ++i) score += relu(activation[i] + shift[i]) * compared[i];
  }
  score = lane_sum<2>(score);

  const int patch = tile_row(), rank = rank_of(score);
  if (tile_column() == 0) {
    scores[window * kTile + patch] = score;
    order[window * kTile + rank] = patch;
  }
  // A patch's two lanes write neighbouring vectors, which fill whole 32-byte sectors.
  T* ranked = rows + shape.offset(window, rank);
  T* raster = rows + shape.offset(window, patch, shape.paths - 1);
  for (int k = tile_column(); k < shape.values; k += kTile) {
    copy_vector(ranked + k, patches + patch * kStride + k);
    if (shape.paths == 2) copy_vector(raster + k, patches + patch * kStride + k);
  }
}
