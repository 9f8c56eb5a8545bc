// Grouped attention's matrix products. Normalised tokens are never stored: each kernel makes them from the raw ones.
//
// X is the tokens' type and T that of the products. Matrices with a column per token are `padded` wide. In the dot
// products, column `length` holds each row's sum over channels, which the layer norm's gradient needs.
#pragma once

#include "tiles.cuh"

constexpr int kChunk = 64;    // tokens or channels in shared memory at once
constexpr int kRowTiles = 6;  // ViT-B's 84 output rows fit one block
constexpr int kRows = kRowTiles * kTile;
constexpr int kRowLanes = kChunk / kVector;  // threads that copy one row of a chunk
constexpr int kRowStep = kThreads / kRowLanes;
constexpr int kOwnTokens = kChunk / kRowStep;

struct TokensShape {
  int length, padded, width;
};

// In a chunk, a thread has one vector in each of the rows chunk_row(0), chunk_row(1), ...
__device__ inline int chunk_row(int i) { return threadIdx.x / kRowLanes + i * kRowStep; }
__device__ inline int chunk_column() { return threadIdx.x % kRowLanes * kVector; }

// Copies Rows x kChunk of a (rows, columns) matrix to shared memory, with zeros past its edges.
template <int Rows, class T>
__device__ inline void stage(T* to, const T* matrix, int first_row, int rows, int first_column, int columns) {
  const int column = first_column + chunk_column();
#pragma unroll
  for (int i = 0; i < Rows / kRowStep; ++i) {
    const int row = first_row + chunk_row(i);
    T* target = to + chunk_row(i) * stride_for<T>(kChunk) + chunk_column();
    if (row < rows && column < columns) {
      copy_vector(target, matrix + static_cast<int64_t>(row) * columns + column);
    } else {
      zero_vector(target);
    }
  }
}

// Writes a warp's tile into a (rows, columns) matrix, leaving out what is past its edges.
template <class T, class Out>
__device__ inline void write_tile(Out* matrix, const Product<T>& product, float* scratch, int first_row, int rows,
                                  int first_column, int columns) {
  float values[kVector];
  unpack(values, product, scratch);
  const int row = first_row + tile_row(), column = first_column + tile_column();
  if (row < rows && column < columns) store_vector(matrix + static_cast<int64_t>(row) * columns + column, values);
}

// One frame's tokens, and the moments of those that this thread has in a chunk.
template <class X>
struct Tokens {
  const X* frame;
  TokensShape shape;
  int first = 0;
  float mean[kOwnTokens] = {}, scale[kOwnTokens] = {};

  __device__ Tokens(const X* tokens, int64_t index, TokensShape shape)
      : frame(tokens + index * shape.length * shape.width), shape(shape) {}
  __device__ int token(int i) const { return first + chunk_row(i); }
  __device__ int64_t offset(int i, int channel) const {
    return static_cast<int64_t>(token(i)) * shape.width + channel + chunk_column();
  }

  __device__ void raw(float (&x)[kVector], int i, int channel) const {
#pragma unroll
    for (int j = 0; j < kVector; ++j) x[j] = 0.f;
    if (token(i) < shape.length) load_vector(x, frame + offset(i, channel));
  }

  __device__ void normalised(float (&x)[kVector], int i, int channel) const {
    raw(x, i, channel);
#pragma unroll
    for (int j = 0; j < kVector; ++j) x[j] = (x[j] - mean[i]) * scale[i];
  }

  __device__ void seek(int first_token, const float* moments) {
    first = first_token;
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const bool live = token(i) < shape.length;
      mean[i] = live ? moments[token(i)] : 0.f;
      scale[i] = live ? moments[shape.padded + token(i)] : 0.f;
    }
  }

  // One pass, about the first chunk's mean so that the squares do not cancel.
  __device__ void measure(int first_token, float eps) {
    first = first_token;
    float x[kVector], total[kOwnTokens] = {}, squares[kOwnTokens] = {};
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      raw(x, i, 0);
#pragma unroll
      for (int j = 0; j < kVector; ++j) mean[i] += x[j];
      mean[i] = lane_sum<kRowLanes>(mean[i]) / kChunk;
    }
    for (int channel = 0; channel < shape.width; channel += kChunk) {
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        raw(x, i, channel);
#pragma unroll
        for (int j = 0; j < kVector; ++j) {
          total[i] += x[j] - mean[i];
          squares[i] += (x[j] - mean[i]) * (x[j] - mean[i]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const float offset = lane_sum<kRowLanes>(total[i]) / shape.width;
      const float variance = lane_sum<kRowLanes>(squares[i]) / shape.width - offset * offset;
      mean[i] += offset;
      scale[i] = token(i) < shape.length ? 1.f / sqrtf(variance + eps) : 0.f;
    }
  }

  // The token after the last becomes `after_last` in every channel.
  template <class T>
  __device__ void stage_normalised(T* to, int channel, float after_last) const {
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      float x[kVector];
      normalised(x, i, channel);
#pragma unroll
      for (int j = 0; j < kVector; ++j) x[j] = token(i) == shape.length ? after_last : x[j];
      store_vector(to + chunk_row(i) * stride_for<T>(kChunk) + chunk_column(), x);
    }
  }
};

// dots = vectors @ normalised tokens^T. The grid is (frames, chunks of tokens, groups of rows); a warp has 16 tokens.
template <class T, class X>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    token_dots_kernel(const X* __restrict__ all_tokens, const T* __restrict__ vectors, float* moments,
                      float* __restrict__ dots, float eps, bool measure, TokensShape shape, int rows) {
  constexpr int kStride = stride_for<T>(kChunk);
  alignas(32) __shared__ T x[kChunk * kStride];
  alignas(32) __shared__ T left[kRows * kStride];
  alignas(32) __shared__ float scratch[kWarps][kTile * kScratchStride];
  const int64_t frame = blockIdx.x;
  const int first_token = blockIdx.y * kChunk, first_row = blockIdx.z * kRows, warp = warp_index();
  moments += frame * 2 * shape.padded;
  Tokens<X> tokens(all_tokens, frame, shape);
  if (measure) {
    tokens.measure(first_token, eps);
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      if (blockIdx.z == 0 && chunk_column() == 0 && tokens.token(i) < shape.padded) {
        moments[tokens.token(i)] = tokens.mean[i];
        moments[shape.padded + tokens.token(i)] = tokens.scale[i];
      }
    }
  } else {
    tokens.seek(first_token, moments);
  }

  Product<T> total[kRowTiles];
  const bool busy = first_token + warp * kTile < shape.padded;
  for (int channel = 0; channel < shape.width; channel += kChunk) {
    tokens.stage_normalised(x, channel, 1.f);
    stage<kRows>(left, vectors + frame * rows * shape.width, first_row, rows, channel, shape.width);
    __syncthreads();
    for (int k = 0; busy && k < kChunk; k += kTile) {
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        if (first_row + tile * kTile >= rows) break;
        total[tile].template add<kPlain, kTransposed>(left + tile * kTile * kStride + k, kStride,
                                                      x + warp * kTile * kStride + k, kStride);
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile) {
    write_tile(dots + frame * rows * shape.padded, total[tile], scratch[warp], first_row + tile * kTile, rows,
               first_token + warp * kTile, shape.padded);
  }
}

// sums = weights @ normalised tokens. The grid is (frames, chunks of channels, groups of rows); a warp has 16 channels.
template <class T, class X>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    token_sums_kernel(const X* __restrict__ all_tokens, const float* __restrict__ moments,
                      const T* __restrict__ weights, T* __restrict__ sums, TokensShape shape, int rows) {
  constexpr int kStride = stride_for<T>(kChunk);
  alignas(32) __shared__ T x[kChunk * kStride];
  alignas(32) __shared__ T left[kRows * kStride];
  alignas(32) __shared__ float scratch[kWarps][kTile * kScratchStride];
  const int64_t frame = blockIdx.x;
  const int channel = blockIdx.y * kChunk, first_row = blockIdx.z * kRows, warp = warp_index();
  Tokens<X> tokens(all_tokens, frame, shape);
  Product<T> total[kRowTiles];
  for (int first_token = 0; first_token < shape.length; first_token += kChunk) {
    tokens.seek(first_token, moments + frame * 2 * shape.padded);
    tokens.stage_normalised(x, channel, 0.f);
    stage<kRows>(left, weights + frame * rows * shape.padded, first_row, rows, first_token, shape.padded);
    __syncthreads();
    for (int k = 0; k < kChunk && first_token + k < shape.length; k += kTile) {
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        if (first_row + tile * kTile >= rows) break;
        total[tile].template add<kPlain, kPlain>(left + tile * kTile * kStride + k, kStride,
                                                 x + k * kStride + warp * kTile, kStride);
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile) {
    write_tile(sums + frame * rows * shape.width, total[tile], scratch[warp], first_row + tile * kTile, rows,
               channel + warp * kTile, shape.width);
  }
}

// One of the two terms of the normalised tokens' gradient, weights^T @ vectors, with dots = vectors @ tokens^T.
template <class T>
struct Term {
  const T* weights;
  const float* dots;
  const T* vectors;
  int rows;

  // The term's mean over channels for one token, plain or times the token, from the small matrices alone.
  __device__ float mean(int64_t frame, int token, bool times_token, TokensShape shape) const {
    float total = 0.f;
    for (int64_t row = frame * rows; row < (frame + 1) * rows; ++row) {
      total += static_cast<float>(weights[row * shape.padded + token]) *
               dots[row * shape.padded + (times_token ? token : shape.length)];
    }
    return total / shape.width;
  }
};

constexpr int kTermRows = 48;

template <class T>
__device__ inline void add_term(Product<T> (&total)[kChunk / kTile], Term<T> term, T* left, T* right, int64_t frame,
                                int first_token, int channel, TokensShape shape) {
  constexpr int kStride = stride_for<T>(kChunk);
  for (int first = 0; first < term.rows; first += kTermRows) {
    stage<kTermRows>(left, term.weights + frame * term.rows * shape.padded, first, term.rows, first_token,
                     shape.padded);
    stage<kTermRows>(right, term.vectors + frame * term.rows * shape.width, first, term.rows, channel, shape.width);
    __syncthreads();
    for (int k = 0; k < kTermRows && first + k < term.rows; k += kTile) {
#pragma unroll
      for (int tile = 0; tile < kChunk / kTile; ++tile) {
        total[tile].template add<kTransposed, kPlain>(left + k * kStride + warp_index() * kTile, kStride,
                                                      right + k * kStride + tile * kTile, kStride);
      }
    }
    __syncthreads();
  }
}

// A token's gradient as a value and as a key, taken through the layer norm. The grid is (frames, chunks of tokens).
template <class T, class X>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    token_gradient_kernel(const X* __restrict__ all_tokens, const float* __restrict__ moments, Term<T> as_value,
                          Term<T> as_key, X* __restrict__ grad_tokens, TokensShape shape) {
  constexpr int kStride = stride_for<T>(kChunk), kGradStride = stride_for<float>(kChunk);
  alignas(32) __shared__ T left[kTermRows * kStride];
  alignas(32) __shared__ T right[kTermRows * kStride];
  alignas(32) __shared__ float grads[kChunk * kGradStride];
  __shared__ float means[2][kChunk];  // plain, and times the token
  static_assert(kThreads == 2 * kChunk, "each thread computes one of the means");
  const int64_t frame = blockIdx.x;
  const int first_token = blockIdx.y * kChunk;
  Tokens<X> tokens(all_tokens, frame, shape);
  tokens.seek(first_token, moments + frame * 2 * shape.padded);
  const int kind = threadIdx.x / kChunk, own = first_token + threadIdx.x % kChunk;
  if (own < shape.length) {
    means[kind][own - first_token] = as_value.mean(frame, own, kind, shape) + as_key.mean(frame, own, kind, shape);
  }

  for (int channel = 0; channel < shape.width; channel += kChunk) {
    Product<T> total[kChunk / kTile];
    add_term(total, as_value, left, right, frame, first_token, channel, shape);
    add_term(total, as_key, left, right, frame, first_token, channel, shape);
#pragma unroll
    for (int tile = 0; tile < kChunk / kTile; ++tile) {
      total[tile].store(grads + warp_index() * kTile * kGradStride + tile * kTile, kGradStride);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      if (tokens.token(i) >= shape.length) break;
      const int row = chunk_row(i);
      float x[kVector], grad[kVector];
      tokens.normalised(x, i, channel);
      load_vector(grad, grads + row * kGradStride + chunk_column());
#pragma unroll
      for (int j = 0; j < kVector; ++j) grad[j] = (grad[j] - means[0][row] - x[j] * means[1][row]) * tokens.scale[i];
      store_vector(grad_tokens + frame * shape.length * shape.width + tokens.offset(i, channel), grad);
    }
  }
}
