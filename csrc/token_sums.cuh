// Weighted sums of a frame's normalised tokens.
#pragma once

#include "products.cuh"

// A block's warps stand in a grid over channels and rows, each with 3 x 3 tiles. That covers ViT-B's 84 output rows and
// a quarter of its channels.
constexpr int kSumsWarpsAcross = 4, kSumsWarpsDown = 2;
constexpr int kSumsTilesAcross = 3, kSumsTilesDown = 3;
constexpr int kSumsThreads = kSumsWarpsAcross * kSumsWarpsDown * kWarp;
constexpr int kSumsChannels = kSumsWarpsAcross * kSumsTilesAcross * kTile;
constexpr int kSumsRows = kSumsWarpsDown * kSumsTilesDown * kTile;
constexpr int kSumsStages = 4;

template <class T>
struct SumsShared {
  static constexpr int kTokens = 64 / sizeof(T);  // in a stage
  struct Stage {
    Tile<T, kSumsRows, kTokens> weights;
    Tile<T, kTokens, kSumsChannels> tokens;
  } stages[kSumsStages];
};

// A block's frame and first channel. A frame's blocks are neighbours, so that they find its weights in the cache.
struct ChannelSpan {
  int frame, first;

  __device__ ChannelSpan(int width, int channels)
      : frame(blockIdx.x / ceil_div(width, channels)), first(blockIdx.x % ceil_div(width, channels) * channels) {}
};

// The grid is (frames x chunks of channels, groups of rows).
template <class T>
__global__ void __launch_bounds__(kSumsThreads, sizeof(T) == 2 ? 2 : 1)
    token_sums_kernel(Matrix<const T> normalised, Matrix<const T> all_weights, Matrix<T> out) {
  auto& shared = shared_memory<SumsShared<T>>();
  constexpr int kTokens = SumsShared<T>::kTokens;
  const ChannelSpan span(out.columns, kSumsChannels);
  const Matrix<const T> tokens = normalised[span.frame], weights = all_weights[span.frame];
  const int first_row = blockIdx.y * kSumsRows, rows = weights.rows - first_row;
  const int own_channel = warp_index() % kSumsWarpsAcross * kSumsTilesAcross * kTile;
  const auto own_row = [](int i) { return (i * kSumsWarpsDown + warp_index() / kSumsWarpsAcross) * kTile; };
  const bool busy = span.first + own_channel < out.columns && own_row(0) < rows;

  Pipeline pipeline(shared.stages, ceil_div(tokens.rows, kTokens), [&](auto& stage, int step) {
    prefetch<kSumsThreads>(stage.tokens, tokens, step * kTokens, span.first);
    prefetch<kSumsThreads>(stage.weights, weights, first_row, step * kTokens, rows);
  });
  Sums sums[kSumsTilesDown][kSumsTilesAcross];
  for (int first = 0; first < tokens.rows; first += kTokens) {
    const auto& stage = pipeline.next();
#pragma unroll
    for (int k = 0; k < kTokens; k += kTile) {
      if (!busy || first + k >= tokens.rows) break;
      Operand<T, kRight> right[kSumsTilesAcross];
#pragma unroll
      for (int j = 0; j < kSumsTilesAcross; ++j)
        right[j] = operand<kRight, kDown>(stage.tokens, k, own_channel + j * kTile);
#pragma unroll
      for (int i = 0; i < kSumsTilesDown; ++i) {
        if (own_row(i) >= rows) break;
        const auto left = operand<kLeft, kAlong>(stage.weights, own_row(i), k);
#pragma unroll
        for (int j = 0; j < kSumsTilesAcross; ++j) sums[i][j].add(left, right[j]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kSumsTilesDown; ++i) {
    if (!busy || own_row(i) >= rows) break;
#pragma unroll
    for (int j = 0; j < kSumsTilesAcross; ++j) {
      sums[i][j].store(out[span.frame], first_row + own_row(i), span.first + own_channel + j * kTile);
    }
  }
}
