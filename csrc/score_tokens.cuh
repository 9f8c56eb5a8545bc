// The layer norm of a block's tokens, and then their scores. 64 whole tokens do not fit in shared memory beside the
// queries, so the products read the normalised tokens back from the cache.
#pragma once

#include "token_dots.cuh"

constexpr int kHeldChannels = 1024;  // of a token, in a warp's registers; any others are read once for each pass

// A warp's token.
template <class X>
class Token {
 public:
  static constexpr int kOwn = kWidest<X>;
  using Vector = Packed<X, kOwn>;

  // Starts the loads, unless `index` has reached `end`.
  __device__ Token(const Matrix<const X>& tokens, int index, int end)
      : row_(tokens.row(index < end ? index : 0)), width_(index < end ? tokens.columns : 0) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (channel(i) < width_) held_[i].load(row_ + channel(i));
    }
  }

  // Calls visit(first channel, vector) for each of this lane's vectors.
  template <class Visit>
  __device__ void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (channel(i) < width_) visit(channel(i), held_[i]);
    }
#pragma unroll 1
    for (int i = kHeld; channel(i) < width_; ++i) {
      Vector vector;
      vector.load(row_ + channel(i));
      visit(channel(i), vector);
    }
  }

  // The mean over channels of term(x).
  template <class Term>
  __device__ float mean(Term term) const {
    float total = 0.f;
    each([&](int, const Vector& vector) {
      float part = 0.f;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) part += term(vector[i]);
      total += part;
    });
    return lane_sum(total) / width_;
  }

 private:
  static constexpr int kHeld = kHeldChannels / (kWarp * kOwn);
  __device__ static int channel(int i) { return (i * kWarp + lane_index()) * kOwn; }

  Vector held_[kHeld];
  const X* row_;
  int width_;
};

// Returns 1 / the token's deviation.
template <class T, class X>
__device__ inline float normalise(T* to, const Token<X>& token, float eps) {
  const float mean = token.mean([](float x) { return x; });
  const float scale = 1.f / sqrtf(token.mean([&](float x) { return (x - mean) * (x - mean); }) + eps);
  token.each([&](int channel, const auto& vector) {
    float values[Token<X>::kOwn];
#pragma unroll
    for (int i = 0; i < Token<X>::kOwn; ++i) values[i] = (vector[i] - mean) * scale;
    store_vector(to + channel, values);
  });
  return scale;
}

// X is the tokens' type and T that of the products.
template <class T, class X>
__global__ void __launch_bounds__(kDotsThreads, 2)
    score_tokens_kernel(Matrix<const X> all_tokens, Matrix<const T> queries, Matrix<T> all_normalised,
                        float* __restrict__ scales, Matrix<float> scores, float eps) {
  const TokenSpan span(scores.columns);
  const Matrix<const X> tokens = all_tokens[span.frame];
  const Matrix<T> normalised = all_normalised[span.frame];
  const int end = smaller(span.end, tokens.rows);
  scales += static_cast<int64_t>(span.frame) * scores.columns;

  Token<X> token(tokens, span.first + warp_index(), end);
  for (int index = span.first + warp_index(); index < span.end; index += kDotsWarps) {
    const Token<X> next(tokens, index + kDotsWarps, end);
    const float scale = index < end ? normalise(normalised.row(index), token, eps) : 0.f;
    if (lane_index() == 0) scales[index] = scale;
    token = next;
  }
  span_dots<T>({normalised.data, normalised.rows, normalised.columns}, queries[span.frame], scores[span.frame], span);
}
