// Grouped attention's softmax over the class token and one stripe, and its gradient. A warp takes one query.
#pragma once

#include "lanes.cuh"

constexpr int kLaneTokens = 4;  // that a lane loads before it waits
constexpr int kWarpTokens = kLaneTokens * kWarp;

struct StripesShape {
  int queries;  // in all frames
  int length, padded, heads, granularities, all_stripes;
  int counts[kMaxGranularities];
};

// The stripes of one query, and the row of its first stripe among the (frame, stripe, head) rows.
struct Stripes {
  int count = 0, run;
  int64_t first_row;

  __device__ Stripes(int query, const StripesShape& shape) {
    const int granularity = query / shape.heads % shape.granularities;
    const int64_t frame = query / (shape.heads * shape.granularities);
    int before = 0;
#pragma unroll
    for (int i = 0; i < kMaxGranularities; ++i) {
      count += i == granularity ? shape.counts[i] : 0;
      before += i < granularity ? shape.counts[i] : 0;
    }
    run = (shape.length - 1) / count;
    first_row = (frame * shape.all_stripes + before) * shape.heads + query % shape.heads;
  }
};

// Over the class token and tokens `first` to `end`.
struct Softmax {
  const float* scores;
  int first, end;
  float peak, share;

  __device__ Softmax(const float* scores, int stripe, int run)
      : scores(scores), first(1 + stripe * run), end(first + run), peak(scores[0]) {
    each(scores, [&](int, float score) { peak = fmaxf(peak, score); });
    peak = lane_max(peak);
    float mass = 0.f;
    each(scores, [&](int, float score) { mass += expf(score - peak); });
    share = 1.f / (lane_sum(mass) + expf(scores[0] - peak));
  }
  __device__ float weight(int token) const { return expf(scores[token] - peak) * share; }

  // Calls visit(token, row[token]) for this lane's tokens of the stripe, without the class token.
  template <class Visit>
  __device__ void each(const float* row, Visit visit) const {
    for (int start = first + lane_index(); start < end; start += kWarpTokens) {
      float values[kLaneTokens];
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) values[i] = row[smaller(start + i * kWarp, end - 1)];
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) {
        if (start + i * kWarp < end) visit(start + i * kWarp, values[i]);
      }
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    stripe_softmax_kernel(const float* __restrict__ scores, T* __restrict__ weights, StripesShape shape) {
  const int query = blockIdx.x * kWarps + warp_index();
  if (query >= shape.queries) return;
  const Stripes stripes(query, shape);
  for (int stripe = 0; stripe < stripes.count; ++stripe) {
    const Softmax softmax(scores + static_cast<int64_t>(query) * shape.padded, stripe, stripes.run);
    T* row = weights + (stripes.first_row + stripe * shape.heads) * shape.padded;
    for (int token = lane_index(); token < shape.padded; token += kWarp) {
      const bool inside = token == 0 || (token >= softmax.first && token < softmax.end);
      row[token] = static_cast<T>(inside ? softmax.weight(token) : 0.f);
    }
  }
}

constexpr int kMaxHeadWarps = 12;  // ViT-B's heads fit one pass

// What each warp's head adds to the layer norm's two sums, for a few tokens.
struct NormShares {
  float at[kMaxHeadWarps][2][kWarpTokens];

  // Adds up `heads` of them in a fixed order, onto what `terms` (2, padded) holds unless these are the first.
  __device__ void add_to(float* terms, int padded, int tokens, int heads, bool first) const {
    __syncthreads();
    for (int i = threadIdx.x; i < 2 * kWarpTokens; i += blockDim.x) {
      const int kind = i / kWarpTokens, token = i % kWarpTokens;
      if (token >= tokens) continue;
      float total = first ? 0.f : terms[kind * padded + token];
      for (int head = 0; head < heads; ++head) total += at[head][kind][token];
      terms[kind * padded + token] = total;
    }
    __syncthreads();
  }
};

// A block takes one granularity of one frame. The weights are computed again in fp32: the stored ones do not sum to 1.
template <class T>
__global__ void __launch_bounds__(kMaxHeadWarps* kWarp, kMinBlocks)
    stripe_softmax_gradient_kernel(const float* __restrict__ all_scores, const float* __restrict__ grad_weights,
                                   T* __restrict__ all_grad_scores, float* __restrict__ terms, StripesShape shape) {
  auto& shares = shared_memory<NormShares>();
  const int warps = blockDim.x / kWarp, length = shape.length, padding = shape.padded - length;
  terms += static_cast<int64_t>(blockIdx.x) * 2 * shape.padded;
  if (static_cast<int>(threadIdx.x) < padding)
    terms[length + threadIdx.x] = terms[shape.padded + length + threadIdx.x] = 0.f;

  for (int first_head = 0; first_head < shape.heads; first_head += warps) {
    // Spare warps repeat the last head and write nothing, since the block's barriers need them.
    const int heads = smaller(warps, shape.heads - first_head);
    const bool live = warp_index() < heads;
    const int query = blockIdx.x * shape.heads + first_head + smaller(warp_index(), heads - 1);
    const Stripes stripes(query, shape);
    const float* scores = all_scores + static_cast<int64_t>(query) * shape.padded;
    T* grad_scores = all_grad_scores + static_cast<int64_t>(query) * shape.padded;
    if (live && lane_index() < padding) grad_scores[length + lane_index()] = static_cast<T>(0.f);

    // The shares count the rounded gradient, since that is what the tokens' gradient multiplies.
    const auto finish = [&](int token, int place, float grad_score, float as_value, float as_value_along) {
      const T rounded = static_cast<T>(grad_score);
      if (live) grad_scores[token] = rounded;
      shares.at[warp_index()][0][place] = as_value + static_cast<float>(rounded) * scores[length];
      shares.at[warp_index()][1][place] = as_value_along + static_cast<float>(rounded) * scores[token];
    };
    float class_grad = 0.f, class_value = 0.f, class_value_along = 0.f;
    for (int stripe = 0; stripe < stripes.count; ++stripe) {
      const float* grad = grad_weights + (stripes.first_row + stripe * shape.heads) * shape.padded;
      const float at_class = grad[0], row_sum = grad[length];
      const Softmax softmax(scores, stripe, stripes.run);
      float expected = 0.f;
      softmax.each(grad, [&](int token, float value) { expected += softmax.weight(token) * value; });
      const float class_weight = softmax.weight(0);
      expected = lane_sum(expected) + class_weight * at_class;
      class_grad += class_weight * (at_class - expected);
      class_value += class_weight * row_sum;
      class_value_along += class_weight * at_class;

      for (int start = softmax.first; start < softmax.end; start += kWarpTokens) {
        const int tokens = smaller(kWarpTokens, softmax.end - start);
        for (int place = lane_index(); place < tokens; place += kWarp) {
          const int token = start + place;
          const float weight = softmax.weight(token);
          finish(token, place, weight * (grad[token] - expected), weight * row_sum, weight * grad[token]);
        }
        shares.add_to(terms + start, shape.padded, tokens, heads, first_head == 0);
      }
    }
    if (lane_index() == 0) finish(0, 0, class_grad, class_value, class_value_along);
    shares.add_to(terms, shape.padded, 1, heads, first_head == 0);
  }
}
