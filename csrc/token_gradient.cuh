// The gradients of the tokens, through the layer norm, and of the queries, in one pass over the tokens.
//
// A token is both a key and a value, so its gradient is one product: [grad_scores; weights]^T @ [queries; grad_out].
#pragma once

#include "token_sums.cuh"

constexpr int kBackwardTilesAcross = 2;  // of channels, for each warp
constexpr int kBackwardChannels = kWarps * kBackwardTilesAcross * kTile;
constexpr int kBackwardStages = 2;
constexpr int kQueryTiles = 3;
constexpr int kMaxHeldQueries = kQueryTiles * kTile;  // whose gradients fit in registers

template <class T>
struct TokenGradientShared {
  static constexpr int kTokens = 64 / sizeof(T);  // in a stage
  static constexpr int kRows = 256 / sizeof(T);   // in a group; in half precision ViT-B's 36 + 84 are one
  static_assert(kMaxHeldQueries <= kRows, "the queries are in the first group");
  Tile<T, kRows, kBackwardChannels> vectors;
  struct Stage {
    Tile<T, kRows, kTokens> weights;
    Tile<T, kTokens, kBackwardChannels> tokens;
    Tile<float, 2 * kMaxGranularities, kTokens, 0> terms;  // unpadded, for three blocks to fit sm_90's 228 KB
  } stages[kBackwardStages];
};

// Two matrices, one below the other, as a source for `prefetch`.
template <class T>
struct Stacked {
  Matrix<const T> top, bottom;
  int rows, columns;

  __device__ Stacked(Matrix<const T> top, Matrix<const T> bottom)
      : top(top), bottom(bottom), rows(top.rows + bottom.rows), columns(top.columns) {}
  __device__ const T* row(int index) const {
    const bool above = index < top.rows;
    return Matrix<const T>{above ? top.data : bottom.data, rows, columns}.row(index - (above ? 0 : top.rows));
  }
};

template <class T>
struct TokenGradientInputs {
  Matrix<const T> normalised, weights, grad_scores, grad_out, queries;
  Matrix<const float> terms;  // the layer norm's two sums, a pair of rows for each granularity
  const float* scales;
};

// The layer norm's gradient for one token.
class NormGradient {
 public:
  template <class Terms>
  __device__ NormGradient(const Terms& terms, int rows, int column, float per_channel, float scale) : scale_(scale) {
#pragma unroll
    for (int row = 0; row < 2 * kMaxGranularities; row += 2) {
      if (row >= rows) break;
      mean_ += terms.at[row][column];
      along_token_ += terms.at[row + 1][column];
    }
    mean_ *= per_channel;
    along_token_ *= per_channel;
  }
  __device__ float operator()(float grad, float normalised) const {
    return (grad - mean_ - normalised * along_token_) * scale_;
  }

 private:
  float mean_ = 0.f, along_token_ = 0.f, scale_;
};

// The grid is frames x chunks of channels. X is the tokens' type and T that of the products. `grad_queries` has up to
// kMaxHeldQueries rows, or none.
template <class T, class X>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    token_gradient_kernel(TokenGradientInputs<T> in, Matrix<X> grad_tokens, Matrix<T> grad_queries) {
  using Shared = TokenGradientShared<T>;
  constexpr int kTokens = Shared::kTokens, kRows = Shared::kRows, kTokenTiles = kTokens / kTile;
  auto& shared = shared_memory<Shared>();
  const ChannelSpan span(grad_tokens.columns, kBackwardChannels);
  const Matrix<const T> tokens = in.normalised[span.frame];
  const Stacked<T> weights(in.grad_scores[span.frame], in.weights[span.frame]);
  const Stacked<T> vectors(in.queries[span.frame], in.grad_out[span.frame]);
  const float* scales = in.scales + static_cast<int64_t>(span.frame) * weights.columns;
  const int groups = ceil_div(weights.rows, kRows), own_channel = warp_index() * kBackwardTilesAcross * kTile;
  const bool busy = span.first + own_channel < tokens.columns;
  const float per_channel = 1.f / tokens.columns;

  prefetch<kThreads>(shared.vectors, vectors, 0, span.first);
  Pipeline pipeline(shared.stages, ceil_div(tokens.rows, kTokens) * groups, [&](auto& stage, int step) {
    const int first = step / groups * kTokens;
    prefetch<kThreads>(stage.tokens, tokens, first, span.first);
    prefetch<kThreads>(stage.weights, weights, step % groups * kRows, first);
    prefetch<kThreads>(stage.terms, in.terms[span.frame], 0, first, in.terms.rows);
  });

  Sums of_queries[kQueryTiles][kBackwardTilesAcross];
  for (int first = 0; first < tokens.rows; first += kTokens) {
    float scale[kTokenTiles][Sums::kRows];
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
#pragma unroll
      for (int r = 0; r < Sums::kRows; ++r)
        scale[i][r] = scales[smaller(first + i * kTile + Sums::row(r), tokens.rows)];
    }

    Sums of_tokens[kTokenTiles][kBackwardTilesAcross];
    const typename Shared::Stage* stage = nullptr;
    for (int first_row = 0; first_row < weights.rows; first_row += kRows) {
      stage = &pipeline.next();
      if (groups > 1 && (first > 0 || first_row > 0)) {  // only a single group of vectors can stay
        prefetch<kThreads>(shared.vectors, vectors, first_row, span.first);
        finish_copies();
      }
      if (!busy) continue;
      Operand<T, kRight> right[kBackwardTilesAcross];
      const auto load_right = [&](const auto& tile, int row) {
#pragma unroll
        for (int j = 0; j < kBackwardTilesAcross; ++j)
          right[j] = operand<kRight, kDown>(tile, row, own_channel + j * kTile);
      };
      const auto add = [&](Sums(&sums)[kBackwardTilesAcross], const Operand<T, kLeft>& left) {
#pragma unroll
        for (int j = 0; j < kBackwardTilesAcross; ++j) sums[j].add(left, right[j]);
      };
#pragma unroll 2
      for (int k = 0; k < smaller(kRows, weights.rows - first_row); k += kTile) {
        load_right(shared.vectors, k);
#pragma unroll
        for (int i = 0; i < kTokenTiles; ++i) add(of_tokens[i], operand<kLeft, kDown>(stage->weights, k, i * kTile));
      }
      if (first_row > 0) continue;
#pragma unroll
      for (int k = 0; k < kTokens; k += kTile) {
        load_right(stage->tokens, k);
#pragma unroll
        for (int i = 0; i < kQueryTiles; ++i) {
          if (i * kTile < grad_queries.rows) add(of_queries[i], operand<kLeft, kAlong>(stage->weights, i * kTile, k));
        }
      }
    }

#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      if (!busy || first + i * kTile >= tokens.rows) break;
#pragma unroll
      for (int r = 0; r < Sums::kRows; ++r) {
        const int token = i * kTile + Sums::row(r);
        const NormGradient through_norm(stage->terms, in.terms.rows, token, per_channel, scale[i][r]);
#pragma unroll
        for (int j = 0; j < kBackwardTilesAcross; ++j) {
          Run run = of_tokens[i][j].run(r);
          const int channel = own_channel + j * kTile + run.column;
          float normalised[4];
          load_vector(normalised, &stage->tokens.at[token][channel]);
#pragma unroll
          for (int c = 0; c < 4; ++c) run.values[c] = through_norm(run.values[c], normalised[c]);
          if (first + token < tokens.rows) {
            store_vector(grad_tokens[span.frame].row(first + token) + span.first + channel, run.values);
          }
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kQueryTiles; ++i) {
#pragma unroll
    for (int j = 0; j < kBackwardTilesAcross; ++j) {
      of_queries[i][j].store(grad_queries[span.frame], i * kTile, span.first + own_channel + j * kTile);
    }
  }
}
