// Grouped attention's softmax over the class token and one stripe, and its gradient. A warp takes one query.
#pragma once

#include "tiles.cuh"

constexpr int kMaxGranularities = 8;

struct StripesShape {
  int64_t queries;  // in all frames
  int length, padded, heads, granularities, all_stripes;
  int counts[kMaxGranularities];
};

// The stripes of one query, and the row of its first stripe among the (frame, stripe, head) rows.
struct Stripes {
  int count = 0, run;
  int64_t first_row;

  __device__ Stripes(int64_t query, const StripesShape& shape) {
    const int granularity = query / shape.heads % shape.granularities;
    int before = 0;
#pragma unroll
    for (int i = 0; i < kMaxGranularities; ++i) {
      count += i == granularity ? shape.counts[i] : 0;
      before += i < granularity ? shape.counts[i] : 0;
    }
    run = (shape.length - 1) / count;
    first_row = (query / (shape.heads * shape.granularities) * shape.all_stripes + before) * shape.heads +
                query % shape.heads;
  }
};

// Members 0 to `run` of a stripe are the class token and then its own tokens.
struct Softmax {
  const float* scores;
  int start;
  float peak = -INFINITY, mass = 0.f;

  __device__ Softmax(const float* scores, int stripe, int run) : scores(scores), start(stripe * run) {
    for (int member = lane_index(); member <= run; member += kWarp) peak = fmaxf(peak, scores[token(member)]);
    peak = lane_max(peak);
    for (int member = lane_index(); member <= run; member += kWarp) mass += expf(scores[token(member)] - peak);
    mass = lane_sum(mass);
  }
  __device__ int token(int member) const { return member ? start + member : 0; }
  __device__ float weight(int token) const { return expf(scores[token] - peak) / mass; }
};

template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    stripe_softmax_kernel(const float* __restrict__ scores, T* __restrict__ weights, StripesShape shape) {
  const int64_t query = static_cast<int64_t>(blockIdx.x) * kWarps + warp_index();
  if (query >= shape.queries) return;
  const Stripes stripes(query, shape);
  for (int stripe = 0; stripe < stripes.count; ++stripe) {
    const Softmax softmax(scores + query * shape.padded, stripe, stripes.run);
    T* row = weights + (stripes.first_row + stripe * shape.heads) * shape.padded;
    for (int token = lane_index(); token < shape.padded; token += kWarp) {
      const bool inside = token == 0 || (token > softmax.start && token <= softmax.start + stripes.run);
      row[token] = static_cast<T>(inside ? softmax.weight(token) : 0.f);
    }
  }
}

// The weights are computed again in fp32: the stored ones do not sum to exactly 1.
template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    stripe_softmax_gradient_kernel(const float* __restrict__ scores, const float* __restrict__ grad_weights,
                                   T* __restrict__ grad_scores, StripesShape shape) {
  const int64_t query = static_cast<int64_t>(blockIdx.x) * kWarps + warp_index();
  if (query >= shape.queries) return;
  const Stripes stripes(query, shape);
  grad_scores += query * shape.padded;
  float grad_class = 0.f;
  for (int stripe = 0; stripe < stripes.count; ++stripe) {
    const Softmax softmax(scores + query * shape.padded, stripe, stripes.run);
    const float* grad = grad_weights + (stripes.first_row + stripe * shape.heads) * shape.padded;
    float expected = 0.f;
    for (int member = lane_index(); member <= stripes.run; member += kWarp) {
      expected += softmax.weight(softmax.token(member)) * grad[softmax.token(member)];
    }
    expected = lane_sum(expected);
    grad_class += softmax.weight(0) * (grad[0] - expected);
    for (int token = softmax.start + 1 + lane_index(); token <= softmax.start + stripes.run; token += kWarp) {
      grad_scores[token] = static_cast<T>(softmax.weight(token) * (grad[token] - expected));
    }
  }
  if (lane_index() == 0) grad_scores[0] = static_cast<T>(grad_class);
  for (int token = shape.length + lane_index(); token < shape.padded; token += kWarp) {
    grad_scores[token] = static_cast<T>(0.f);
  }
}
