// Grids, shapes and type dispatch for every kernel. The including file provides CUDA's types and
// launch(kernel, grid, threads, stream, arguments...).
#pragma once

#include "attention.cuh"
#include "partition.cuh"
#include "pooling.cuh"
#include "softmax.cuh"
#include "softsort.cuh"

inline unsigned blocks(int64_t items, int per_block) {
  const int64_t count = (items + per_block - 1) / per_block;
  if (count > INT32_MAX) throw std::length_error("the input needs more than 2^31 blocks; use a smaller batch");
  return static_cast<unsigned>(count);
}

inline RowsShape rows_shape(const Tensor& rows) {
  return {rows.shape.at(0), rows.shape.at(1), rows.size(2), rows.size(4), rows.size(5), rows.size(6)};
}

inline StripesShape stripes_shape(const Call& call) {
  const Tensor& scores = call.tensors.at(0);
  StripesShape shape{};
  shape.queries = scores.shape.at(0) * scores.shape.at(1);
  shape.length = static_cast<int>(call.numbers.at(0));
  shape.padded = scores.size(2);
  shape.granularities = static_cast<int>(call.numbers.size()) - 1;
  if (shape.granularities > kMaxGranularities) throw std::length_error("too many granularities");
  shape.heads = scores.size(1) / shape.granularities;
  for (int i = 0; i < shape.granularities; ++i) shape.all_stripes += shape.counts[i] = static_cast<int>(call.numbers[i + 1]);
  return shape;
}

template <class T, class X>
void launch_on_tokens(const Call& call) {
  const std::vector<Tensor>& t = call.tensors;
  const unsigned frames = blocks(t.at(0).shape.at(0), 1);
  const Tensor& moments = t.at(call.kernel == "token_dots" ? 2 : 1);
  const TokensShape shape{t[0].size(1), moments.size(2), t[0].size(2)};
  if (call.kernel == "token_dots") {
    const int rows = t[1].size(1);
    launch(token_dots_kernel<T, X>, dim3(frames, blocks(shape.padded, kChunk), blocks(rows, kRows)), kThreads,
           call.stream, t[0].as<X>(), t[1].as<T>(), t[2].as<float>(), t.at(3).as<float>(),
           static_cast<float>(call.numbers.at(0)), call.numbers.at(1) != 0, shape, rows);
  } else if (call.kernel == "token_sums") {
    const int rows = t.at(2).size(1);
    launch(token_sums_kernel<T, X>, dim3(frames, blocks(shape.width, kChunk), blocks(rows, kRows)), kThreads,
           call.stream, t[0].as<X>(), t[1].as<float>(), t[2].as<T>(), t.at(3).as<T>(), shape, rows);
  } else if (call.kernel == "token_gradient") {
    X* grad_tokens = t.at(8).as<X>();
    const Term<T> as_value{t[2].as<T>(), t[3].as<float>(), t[4].as<T>(), t[2].size(1)};
    const Term<T> as_key{t[5].as<T>(), t[6].as<float>(), t[7].as<T>(), t[5].size(1)};
    launch(token_gradient_kernel<T, X>, dim3(frames, blocks(shape.length, kChunk)), kThreads, call.stream,
           t[0].as<X>(), t[1].as<float>(), as_value, as_key, grad_tokens, shape);
  } else {
    throw std::invalid_argument("no kernel is called " + call.kernel);
  }
}

template <class T>
void launch_typed(const Call& call) {
  const std::vector<Tensor>& t = call.tensors;
  if (call.kernel == "partition") {
    const RowsShape shape = rows_shape(t.at(4));
    const bool pixels = call.numbers.at(0) == kPixelSide;
    launch(partition_kernel<T>, dim3(blocks(shape.all_windows(), kWarps)), kThreads, call.stream, t[0].as<T>(),
           t[1].as<T>(), t[2].as<float>(), t[3].as<float>(), t[4].as<T>(), t.at(5).as<int64_t>(), t.at(6).as<float>(),
           shape, t[1].size(0), pixels ? t[0].size(4) : 0);
  } else if (call.kernel == "softsort_gradient") {
    const RowsShape shape = rows_shape(t.at(0));
    launch(softsort_kernel<T>, dim3(blocks(shape.all_windows(), kWarps)), kThreads, call.stream, t[0].as<T>(),
           t.at(1).as<T>(), t.at(2).as<int64_t>(), t.at(3).as<float>(), t.at(4).as<float>(),
           static_cast<float>(call.numbers.at(0)), shape);
  } else if (call.kernel == "score_gradient") {
    const int shares = t.at(5).size(0), hidden = t[2].size(0);
    launch(score_gradient_kernel<T>, dim3(shares, blocks(hidden, kWarps * kTile)), kThreads, call.stream, t[0].as<T>(),
           t[1].as<float>(), t[2].as<T>(), t[3].as<float>(), t[4].as<float>(), t[5].as<float>(), t.at(6).as<float>(),
           t.at(7).as<float>(), rows_shape(t[0]), hidden);
  } else if (call.kernel == "stripe_softmax") {
    const StripesShape shape = stripes_shape(call);
    launch(stripe_softmax_kernel<T>, dim3(blocks(shape.queries, kWarps)), kThreads, call.stream, t[0].as<float>(),
           t.at(1).as<T>(), shape);
  } else if (call.kernel == "stripe_softmax_gradient") {
    const StripesShape shape = stripes_shape(call);
    launch(stripe_softmax_gradient_kernel<T>, dim3(blocks(shape.queries, kWarps)), kThreads, call.stream,
           t[0].as<float>(), t.at(1).as<float>(), t.at(2).as<T>(), shape);
  } else if (call.kernel == "cosine_pool" || call.kernel == "cosine_pool_gradient") {
    const ClipShape shape{t.at(0).shape.at(1), t[0].size(2), t[0].size(3)};
    const dim3 grid(blocks(t[0].shape[0] * shape.groups, 1));
    const float min_norm = static_cast<float>(call.numbers.at(0));
    if (call.kernel == "cosine_pool") {
      launch(cosine_pool_kernel<T>, grid, kThreads, call.stream, t[0].as<T>(), t.at(1).as<T>(), t.at(2).as<float>(),
             min_norm, shape);
    } else {
      launch(cosine_pool_gradient_kernel<T>, grid, kThreads, call.stream, t[0].as<T>(), t.at(1).as<float>(),
             t.at(2).as<T>(), t.at(3).as<T>(), min_norm, shape);
    }
  } else if (t.at(0).dtype == DType::kFloat) {
    launch_on_tokens<T, float>(call);
  } else {
    launch_on_tokens<T, T>(call);
  }
}

// A call computes in half precision if any of its tensors is in half precision.
inline void dispatch(const Call& call) {
  for (const Tensor& tensor : call.tensors) {
    if (tensor.dtype == DType::kHalf) return launch_typed<__half>(call);
    if (tensor.dtype == DType::kBFloat16) return launch_typed<__nv_bfloat16>(call);
  }
  launch_typed<float>(call);
}
