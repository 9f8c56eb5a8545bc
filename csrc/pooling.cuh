// Temporal cosine pooling. A block takes one token of one clip, and each thread one vector of its channels.
#pragma once

#include "lanes.cuh"

static_assert(kMaxPoolWidth == kThreads * kVector);
constexpr int kFrames = 4;  // loaded, and reduced over the block, together

struct ClipShape {
  int64_t length;
  int groups, width;

  __device__ bool owns_channels() const { return static_cast<int>(threadIdx.x) * kVector < width; }
  // The index of this block's token at `time` in a (B, T, G) array.
  __device__ int64_t place(int64_t time) const {
    return (blockIdx.x / groups * length + time) * groups + blockIdx.x % groups;
  }
  __device__ int64_t offset(int64_t row) const { return row * width + threadIdx.x * kVector; }
};

// Replaces each value with its sum over the block.
__device__ inline void block_sum(float (&values)[kFrames]) {
  __shared__ float partial[kFrames][kWarps];
#pragma unroll
  for (int t = 0; t < kFrames; ++t) {
    const float total = lane_sum(values[t]);
    if (lane_index() == 0) partial[t][warp_index()] = total;
  }
  __syncthreads();
#pragma unroll
  for (int t = 0; t < kFrames; ++t) {
    values[t] = 0.f;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) values[t] += partial[t][warp];
  }
  __syncthreads();
}

// kFrames frames, zero past the clip's end, with 1 / their norms: 0 for those too short to have a direction.
struct Frames {
  float x[kFrames][kVector] = {}, inverse[kFrames] = {};

  template <class T>
  __device__ Frames(const T* clips, int64_t start, ClipShape shape, float min_norm) {
#pragma unroll
    for (int t = 0; t < kFrames; ++t) {
      if (start + t < shape.length && shape.owns_channels())
        load_vector(x[t], clips + shape.offset(shape.place(start + t)));
#pragma unroll
      for (int i = 0; i < kVector; ++i) inverse[t] += x[t][i] * x[t][i];
    }
    block_sum(inverse);
#pragma unroll
    for (int t = 0; t < kFrames; ++t) inverse[t] = sqrtf(inverse[t]) > min_norm ? 1.f / sqrtf(inverse[t]) : 0.f;
  }

  __device__ void add_to(float (&total)[kVector], int t, float factor) const {
#pragma unroll
    for (int i = 0; i < kVector; ++i) total[i] += x[t][i] * factor;
  }

  __device__ void dots(float (&result)[kFrames], const float (&with)[kVector]) const {
#pragma unroll
    for (int t = 0; t < kFrames; ++t) {
      result[t] = 0.f;
#pragma unroll
      for (int i = 0; i < kVector; ++i) result[t] += x[t][i] * with[i];
    }
    block_sum(result);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    cosine_pool_kernel(const T* __restrict__ clips, T* __restrict__ out, float* __restrict__ logits, float min_norm,
                       ClipShape shape) {
  float directions[kVector] = {};
  for (int64_t start = 0; start < shape.length; start += kFrames) {
    const Frames frames(clips, start, shape, min_norm);
#pragma unroll
    for (int t = 0; t < kFrames; ++t) frames.add_to(directions, t, frames.inverse[t]);
  }

  float peak = -INFINITY, mass = 0.f, pooled[kVector] = {};
  for (int64_t start = 0; start < shape.length; start += kFrames) {
    const Frames frames(clips, start, shape, min_norm);
    float logit[kFrames] = {};
#pragma unroll
    for (int t = 0; t < kFrames; ++t) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const float unit = frames.x[t][i] * frames.inverse[t];
        logit[t] += unit * (directions[i] - unit);
      }
    }
    block_sum(logit);
#pragma unroll
    for (int t = 0; t < kFrames; ++t) {
      if (start + t >= shape.length) break;
      if (threadIdx.x == 0) logits[shape.place(start + t)] = logit[t];
      const float higher = fmaxf(peak, logit[t]), decay = expf(peak - higher), weight = expf(logit[t] - higher);
#pragma unroll
      for (int i = 0; i < kVector; ++i) pooled[i] = pooled[i] * decay + frames.x[t][i] * weight;
      peak = higher;
      mass = mass * decay + weight;
    }
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) pooled[i] /= mass;
  if (shape.owns_channels()) store_vector(out + shape.offset(blockIdx.x), pooled);
}

template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    cosine_pool_gradient_kernel(const T* __restrict__ clips, const float* __restrict__ logits,
                                const T* __restrict__ grad_out, T* __restrict__ grad_clips, float min_norm,
                                ClipShape shape) {
  float grad[kVector] = {}, peak = -INFINITY, mass = 0.f;
  if (shape.owns_channels()) load_vector(grad, grad_out + shape.offset(blockIdx.x));
  for (int64_t time = 0; time < shape.length; ++time) peak = fmaxf(peak, logits[shape.place(time)]);
  for (int64_t time = 0; time < shape.length; ++time) mass += expf(logits[shape.place(time)] - peak);
  const auto weight = [&](int64_t time) {
    return time < shape.length ? expf(logits[shape.place(time)] - peak) / mass : 0.f;
  };

  // Pass 0 sums the directions and the weighted mean of grad . frame, pass 1 the gradient of `directions`,
  // and pass 2 writes each frame's gradient.
  float expected = 0.f, directions[kVector] = {}, grad_directions[kVector] = {};
#pragma unroll
  for (int pass = 0; pass < 3; ++pass) {
    for (int64_t start = 0; start < shape.length; start += kFrames) {
      const Frames frames(clips, start, shape, min_norm);
      float grad_weight[kFrames], on_directions[kFrames] = {}, on_gradient[kFrames] = {};
      frames.dots(grad_weight, grad);
      if (pass == 2) {
        frames.dots(on_directions, directions);
        frames.dots(on_gradient, grad_directions);
      }
#pragma unroll
      for (int t = 0; t < kFrames; ++t) {
        const float share = weight(start + t), inverse = frames.inverse[t];
        const float grad_logit = share * (grad_weight[t] - expected);
        if (pass == 0) {
          expected += share * grad_weight[t];
          frames.add_to(directions, t, inverse);
        } else if (pass == 1) {
          frames.add_to(grad_directions, t, grad_logit * inverse);
        } else if (start + t < shape.length && shape.owns_channels()) {
          // Anything along the frame's own direction is projected out, so its self-cosine needs no term.
          const float along = (grad_logit * on_directions[t] + on_gradient[t]) * inverse;
          float result[kVector];
#pragma unroll
          for (int i = 0; i < kVector; ++i) {
            const float across = grad_logit * directions[i] + grad_directions[i] - frames.x[t][i] * inverse * along;
            result[i] = share * grad[i] + across * inverse;
          }
          store_vector(grad_clips + shape.offset(shape.place(start + t)), result);
        }
      }
    }
  }
}
