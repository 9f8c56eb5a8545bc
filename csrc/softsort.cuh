// CAP's backward pass, on the sorted patches: the softsort gradient of the scores, then that of the scoring weights.
#pragma once

#include "partition.cuh"

// A warp copies one window's sorted patches to shared memory.
template <class T>
__device__ inline void load_sorted(T* patches, const T* rows, int64_t window, RowsShape shape) {
  const T* from = rows + shape.offset(window, tile_row());
  for (int k = tile_column(); k < shape.values; k += kTile) {
    copy_vector(patches + tile_row() * stride_for<T>(kMaxValues) + k, from + k);
  }
}

// A warp takes one window. Its tile is (slot, patch), and patch m has rank m.
template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    softsort_kernel(const T* __restrict__ rows, const T* __restrict__ grad_rows, const int64_t* __restrict__ order,
                    const float* __restrict__ scores, float* __restrict__ grad_scores, float temperature,
                    RowsShape shape) {
  constexpr int kStride = stride_for<T>(kMaxValues);
  alignas(32) __shared__ T patches[kWarps][kTile * kStride];
  alignas(32) __shared__ T grads[kWarps][kTile * kStride];
  alignas(32) __shared__ float all_scratch[kWarps][kTile * kScratchStride];
  const int warp = warp_index(), slot = tile_row(), first = tile_column();
  const int64_t window = static_cast<int64_t>(blockIdx.x) * kWarps + warp;
  if (window >= shape.all_windows()) return;
  float* scratch = all_scratch[warp];
  load_sorted(patches[warp], rows, window, shape);
  load_sorted(grads[warp], grad_rows, window, shape);
  __syncwarp();
  Product<T> product;
  for (int k = 0; k < shape.values; k += kTile) {
    product.template add<kPlain, kTransposed>(grads[warp] + k, kStride, patches[warp] + k, kStride);
  }
  float grad_soft[kVector];
  unpack(grad_soft, product, scratch);

  const float score = scores[window * kTile + order[window * kTile + slot]];
  const float centred = score - lane_sum(score) / kWarp;  // two lanes hold each score
  const float steepness = 1.f / (temperature * sqrtf(lane_sum(centred * centred) / (2 * (kTile - 1))) + 1e-6f);
  float soft[kVector], slope[kVector], mass = 0.f, diagonal = 0.f;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const int patch = first + i;
    slope[i] = ((patch > slot) - (patch < slot)) * steepness;
    // Sorted scores make every exponent at most 0, and 0 on the diagonal: no maximum is needed.
    soft[i] = expf((__shfl_sync(kAllLanes, score, 2 * patch) - score) * slope[i]);
    mass += soft[i];
    diagonal += patch == slot ? grad_soft[i] : 0.f;
  }
  mass = lane_sum<2>(mass);
  // A shift of each row cancels below. This one makes flat windows, where the slope is 1e6, exactly 0.
  diagonal = lane_sum<2>(diagonal);
  float expected = 0.f;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    soft[i] /= mass;
    grad_soft[i] -= diagonal;
    expected += soft[i] * grad_soft[i];
  }
  expected = lane_sum<2>(expected);
  float grad_gaps[kVector];
#pragma unroll
  for (int i = 0; i < kVector; ++i) grad_gaps[i] = soft[i] * (grad_soft[i] - expected) * slope[i];
  store_vector(scratch + slot * kScratchStride + first, grad_gaps);
  __syncwarp();

  float grad = 0.f;  // this slot's column less its row
#pragma unroll
  for (int i = 0; i < kVector; ++i) grad += scratch[(first + i) * kScratchStride + slot] - grad_gaps[i];
  grad = lane_sum<2>(grad);
  if (first == 0) grad_scores[window * kTile + slot] = grad;
}

// A block sums its share (blockIdx.x) of the clips' windows, and each warp takes 16 hidden units. The hidden layer
// is computed again, since storing it would take four times the video's memory.
template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    score_gradient_kernel(const T* __restrict__ rows, const float* __restrict__ grad_scores,
                          const T* __restrict__ weight, const float* __restrict__ bias,
                          const float* __restrict__ summary, float* __restrict__ grad_weight,
                          float* __restrict__ grad_bias, float* __restrict__ grad_summary, RowsShape shape,
                          int hidden) {
  constexpr int kStride = stride_for<T>(kMaxValues), kHiddenStride = stride_for<T>(kTile);
  alignas(32) __shared__ T patches[kWarps][kTile * kStride];  // one frame each
  alignas(32) __shared__ T grad_hidden[kWarps][kTile * kHiddenStride];
  alignas(32) __shared__ float scratch[kWarps][kTile * kScratchStride];
  const int warp = warp_index(), first_unit = (blockIdx.y * kWarps + warp) * kTile, unit = first_unit + tile_row();
  const bool busy = first_unit < hidden;
  const float shift = busy ? bias[unit] : 0.f;
  Product<T> weight_total[kMaxValues / kTile];
  float bias_total = 0.f;

  for (int64_t pair = blockIdx.x; pair < shape.clips * shape.windows; pair += gridDim.x) {
    const int64_t first_window = pair / shape.windows * shape.length * shape.windows + pair % shape.windows;
    const float compared = busy ? summary[pair * hidden + unit] : 0.f;
    float summary_total = 0.f;
    for (int64_t start = 0; start < shape.length; start += kWarps) {
      if (start + warp < shape.length) {
        load_sorted(patches[warp], rows, first_window + (start + warp) * shape.windows, shape);
      }
      __syncthreads();
      for (int frame = 0; busy && frame < kWarps && start + frame < shape.length; ++frame) {
        Product<T> product;  // (unit, patch)
        for (int k = 0; k < shape.values; k += kTile) {
          product.template add<kPlain, kTransposed>(weight + first_unit * shape.values + k, shape.values,
                                                    patches[frame] + k, kStride);
        }
        float activation[kVector], grad[kVector];
        unpack(activation, product, scratch[warp]);
        load_vector(grad, grad_scores + (first_window + (start + frame) * shape.windows) * kTile + tile_column());
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          const float active = relu(activation[i] + shift);
          summary_total += active * grad[i];
          grad[i] = active > 0.f ? grad[i] * compared : 0.f;
          bias_total += grad[i];
        }
        store_vector(grad_hidden[warp] + tile_row() * kHiddenStride + tile_column(), grad);
        __syncwarp();
#pragma unroll
        for (int tile = 0; tile < kMaxValues / kTile; ++tile) {
          if (tile * kTile >= shape.values) break;
          weight_total[tile].template add<kPlain, kPlain>(grad_hidden[warp], kHiddenStride,
                                                          patches[frame] + tile * kTile, kStride);
        }
      }
      __syncthreads();
    }
    summary_total = lane_sum<2>(summary_total);
    if (busy && tile_column() == 0) grad_summary[pair * hidden + unit] = summary_total;
  }

  if (!busy) return;
  const int64_t share = static_cast<int64_t>(blockIdx.x) * hidden;
  bias_total = lane_sum<2>(bias_total);
  if (tile_column() == 0) grad_bias[share + unit] = bias_total;
#pragma unroll
  for (int tile = 0; tile < kMaxValues / kTile; ++tile) {
    if (tile * kTile >= shape.values) break;
    weight_total[tile].store(grad_weight + (share + first_unit) * shape.values + tile * kTile, shape.values);
  }
}
