// Dot products of a frame's vectors with its normalised tokens. The column after the last token holds each vector's
// sum over channels, which the layer norm's gradient needs, and later columns hold 0.
#pragma once

#include "products.cuh"

// A block's warps stand in a grid: a column of warps has 16 tokens, and its warps take turns down the vectors.
constexpr int kDotsWarpsAcross = 4, kDotsWarpsDown = 2;
constexpr int kDotsWarps = kDotsWarpsAcross * kDotsWarpsDown;
constexpr int kDotsThreads = kDotsWarps * kWarp;
constexpr int kDotsTokens = kDotsWarpsAcross * kTile;
constexpr int kDotsOwnTiles = 3;  // ViT-B's 84 output rows fit one pass
constexpr int kDotsRows = kDotsWarpsDown * kDotsOwnTiles * kTile;
constexpr int kDotsStages = 3;
static_assert(kDotsOwnTiles <= kDotsWarpsAcross, "a warp takes at most one tile of the remainder");

template <class T>
struct DotsShared {
  static constexpr int kChannels = 128 / sizeof(T);  // in a stage
  static_assert(kWidthMultiple % kChannels == 0);
  struct Stage {
    Tile<T, kDotsRows, kChannels> vectors;
    Tile<T, kDotsTokens + kTile, kChannels> tokens;
  } stages[kDotsStages];
};

// A block's frame and columns. A frame's last block also takes a remainder of up to 16 columns: a block of its own for
// the 257th token would add a wave. A frame's blocks are neighbours, so that they find its vectors in the cache.
struct TokenSpan {
  int frame, first, end;

  __host__ __device__ static int per_frame(int padded) {
    return padded <= kTile ? 1 : ceil_div(padded - kTile, kDotsTokens);
  }
  __device__ explicit TokenSpan(int padded) {
    const int count = per_frame(padded), index = blockIdx.x % count;
    frame = blockIdx.x / count;
    first = index * kDotsTokens;
    end = index == count - 1 ? padded : first + kDotsTokens;
  }
};

template <class T>
__device__ __forceinline__ void span_dots(Matrix<const T> tokens, Matrix<const T> vectors, Matrix<float> dots,
                                          TokenSpan span) {
  auto& shared = shared_memory<DotsShared<T>>();
  constexpr int kChannels = DotsShared<T>::kChannels, kDepth = kChannels / kTile;
  const int across = warp_index() % kDotsWarpsAcross, down = warp_index() / kDotsWarpsAcross;
  const int length = tokens.rows, own_token = span.first + across * kTile;
  const bool has_remainder = span.end > span.first + kDotsTokens;

  // A token of ones, which no copy overwrites, gives the sums over channels. The rows after it are never filled.
  if (length < span.end && threadIdx.x < kChannels) {
    for (auto& stage : shared.stages) stage.tokens.at[length - span.first][threadIdx.x] = static_cast<T>(1.f);
  }
  const auto store = [&](Sums& sums, int row, int token) {
    Sums::each([&](int r, int c) { sums(r, c) = token + Sums::column(c) > length ? 0.f : sums(r, c); });
    sums.store(dots, row, token);
  };

  for (int first_row = 0; first_row < vectors.rows; first_row += kDotsRows) {
    const int rows = vectors.rows - first_row;
    __syncthreads();  // the stages are free, and tokens that the block has just written are visible
    Pipeline pipeline(shared.stages, tokens.columns / kChannels, [&](auto& stage, int step) {
      prefetch<kDotsThreads>(stage.tokens, tokens, span.first, step * kChannels,
                             smaller(span.end, length) - span.first);
      prefetch<kDotsThreads>(stage.vectors, vectors, first_row, step * kChannels, rows);
    });
    Sums sums[kDotsOwnTiles], remainder;
    const auto own_row = [&](int i) { return (i * kDotsWarpsDown + down) * kTile; };
    for (int channel = 0; channel < tokens.columns; channel += kChannels) {
      const auto& stage = pipeline.next();
      if (own_token >= span.end) continue;
      Operand<T, kRight> right[kDepth];
#pragma unroll
      for (int k = 0; k < kDepth; ++k) right[k] = operand<kRight, kAlong>(stage.tokens, across * kTile, k * kTile);
#pragma unroll
      for (int i = 0; i < kDotsOwnTiles; ++i) {
        if (own_row(i) >= rows) break;
        Operand<T, kLeft> left[kDepth];
#pragma unroll
        for (int k = 0; k < kDepth; ++k) left[k] = operand<kLeft, kAlong>(stage.vectors, own_row(i), k * kTile);
#pragma unroll
        for (int k = 0; k < kDepth; ++k) sums[i].add(left[k], right[k]);
        if (!has_remainder || i != across) continue;
#pragma unroll
        for (int k = 0; k < kDepth; ++k)
          remainder.add(left[k], operand<kRight, kAlong>(stage.tokens, kDotsTokens, k * kTile));
      }
    }
#pragma unroll
    for (int i = 0; i < kDotsOwnTiles; ++i) {
      if (own_token >= span.end || own_row(i) >= rows) break;
      store(sums[i], first_row + own_row(i), own_token);
      if (has_remainder && i == across) store(remainder, first_row + own_row(i), span.first + kDotsTokens);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kDotsThreads, 2)
    token_dots_kernel(Matrix<const T> normalised, Matrix<const T> vectors, Matrix<float> dots) {
  const TokenSpan span(dots.columns);
  span_dots(normalised[span.frame], vectors[span.frame], dots[span.frame], span);
}
