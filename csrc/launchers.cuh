// Grids, shapes and types for every kernel. The including file provides CUDA's types, the functions of ptx.cuh, and
// launch<kernel>(stream, Grid, arguments...).
#pragma once

#include "call.h"

namespace {

#include "partition.cuh"
#include "pooling.cuh"
#include "score_gradient.cuh"
#include "score_tokens.cuh"
#include "softmax.cuh"
#include "softsort.cuh"
#include "summarise.cuh"
#include "token_dots.cuh"
#include "token_gradient.cuh"
#include "token_sums.cuh"

template <class T>
constexpr DType kDType = std::is_same_v<T, float>           ? DType::kFloat
                         : std::is_same_v<T, __half>        ? DType::kHalf
                         : std::is_same_v<T, __nv_bfloat16> ? DType::kBFloat16
                         : std::is_same_v<T, int64_t>       ? DType::kInt64
                                                            : DType::kUInt8;

constexpr char kWrongType[] = "a tensor has a dtype that this kernel does not take";

template <class T>
T* data(const Tensor& tensor) {
  if (tensor.dtype != kDType<std::remove_const_t<T>>) throw std::invalid_argument(kWrongType);
  return static_cast<T*>(tensor.data);
}

// The first of a batch, (n, rows, columns).
template <class T>
Matrix<T> matrices(const Tensor& tensor) {
  return {data<T>(tensor), tensor.size(1), tensor.size(2)};
}

// Calls `body` with a value of the first of the types that `tensor` has.
template <class T, class... Others, class Body>
void with_type(const Tensor& tensor, Body body) {
  if (tensor.dtype == kDType<T>) return body(T{});
  if constexpr (sizeof...(Others) > 0) {
    with_type<Others...>(tensor, body);
  } else {
    throw std::invalid_argument(kWrongType);
  }
}

template <class Body>
void with_product_type(const Tensor& tensor, Body body) {
  with_type<__nv_bfloat16, __half, float>(tensor, body);
}

// Kernels count blocks, windows and queries in 32 bits, with room to round up. Only their offsets take 64.
int product(std::initializer_list<int> factors) {
  int64_t total = 1;
  for (const int factor : factors) {
    if ((total *= factor) > 1 << 30)
      throw std::length_error("the input needs more than 2^30 blocks; use a smaller batch");
  }
  return static_cast<int>(total);
}

template <class Shared>
Grid grid_with(int blocks, int threads, int groups = 1) {
  static_assert(sizeof(Shared) <= 99 * 1024, "sm_86 and sm_89 give a block 99 KB");
  return {dim3(blocks, groups), threads, sizeof(Shared)};
}

FramesShape frames_shape(In frames, int patch_height, int patch_width, int window_height, int window_width) {
  const int64_t height = frames.size(3), width = frames.size(4);
  const int pixels = patch_height * patch_width;
  FramesShape shape{};
  shape.clips = frames.size(0);
  shape.length = frames.size(1);
  shape.values = frames.size(2) * pixels;
  shape.patches_across = window_width;
  shape.patch_width = patch_width;
  shape.window_width = window_width * patch_width;
  shape.windows_across = frames.size(4) / shape.window_width;
  shape.windows = product({frames.size(3) / (window_height * patch_height), shape.windows_across});
  shape.patch_down = patch_height * width;
  shape.window_down = window_height * shape.patch_down;
  for (int run = 0; run < kPatchRuns; ++run) {
    const int value = run * kPatchRun;
    shape.runs[run] = (value / pixels * height + value % pixels / patch_width) * width + value % patch_width;
  }
  return shape;
}

RowsShape rows_shape(In rows) {
  RowsShape shape{};
  shape.clips = rows.size(0);
  shape.length = rows.size(1);
  shape.windows = rows.size(2);
  shape.paths = rows.size(4);
  shape.slots = rows.size(5);
  shape.values = rows.size(6);
  return shape;
}

template <class T>
Scoring<T> scoring(In weight, In bias) {
  return {{data<T>(weight), weight.size(0), weight.size(1)}, data<float>(bias)};
}

StripesShape stripes_shape(In scores, int length, const std::vector<int>& stripes) {
  if (stripes.empty() || stripes.size() > kMaxGranularities)
    throw std::length_error("too few or too many granularities");
  StripesShape shape{};
  shape.queries = product({scores.size(0), scores.size(1)});
  shape.length = length;
  shape.padded = scores.size(2);
  shape.granularities = static_cast<int>(stripes.size());
  shape.heads = scores.size(1) / shape.granularities;
  for (int i = 0; i < shape.granularities; ++i) shape.all_stripes += shape.counts[i] = stripes[i];
  return shape;
}

template <class T>
Grid dots_grid(In dots) {
  return grid_with<DotsShared<T>>(product({dots.size(0), TokenSpan::per_frame(dots.size(2))}), kDotsThreads);
}

Grid pooling_grid(In x) { return {dim3(product({x.size(0), x.size(2)})), kThreads, 0}; }
ClipShape clip_shape(In x) { return {x.size(1), x.size(2), x.size(3)}; }

}  // namespace

void summarise(Stream stream, In frames, In weight, In bias, Out means, Out summary, int patch_height, int patch_width,
               int window_height, int window_width) {
  const FramesShape shape = frames_shape(frames, patch_height, patch_width, window_height, window_width);
  const int blocks = ceil_div(product({shape.clips, shape.windows}), kWarps);
  with_product_type(weight, [&](auto product_type) {
    using T = decltype(product_type);
    with_type<T, float, uint8_t>(frames, [&](auto frame_type) {
      using X = decltype(frame_type);
      launch<summarise_kernel<T, X>>(stream, grid_with<SummariseShared<T>>(blocks, kThreads), data<X>(frames),
                                     scoring<T>(weight, bias), data<T>(means), data<float>(summary), shape);
    });
  });
}

void partition(Stream stream, In frames, In weight, In bias, In summary, Out rows, Out order, Out scores,
               int patch_height, int patch_width, int window_height, int window_width) {
  const FramesShape shape = frames_shape(frames, patch_height, patch_width, window_height, window_width);
  const int blocks = ceil_div(product({shape.clips, ceil_div(shape.length, kPartitionFrames), shape.windows}), kWarps);
  with_product_type(weight, [&](auto product_type) {
    using T = decltype(product_type);
    const Partitioned<T> out{data<T>(rows), data<int64_t>(order), data<float>(scores)};
    with_type<T, float, uint8_t>(frames, [&](auto frame_type) {
      using X = decltype(frame_type);
      launch<partition_kernel<T, X>>(stream, grid_with<PartitionShared<T>>(blocks, kThreads), data<X>(frames),
                                     scoring<T>(weight, bias), data<float>(summary), out, shape, rows_shape(rows));
    });
  });
}

void softsort_gradient(Stream stream, In rows, In grad_rows, In order, In scores, Out grad_scores, float temperature) {
  const RowsShape shape = rows_shape(rows);
  const int blocks = ceil_div(product({shape.clips, shape.length, shape.windows}), kWarps);
  with_product_type(rows, [&](auto product_type) {
    using T = decltype(product_type);
    launch<softsort_gradient_kernel<T>>(stream, grid_with<SoftsortShared<T>>(blocks, kThreads), data<T>(rows),
                                        data<T>(grad_rows), data<int64_t>(order), data<float>(scores),
                                        data<float>(grad_scores), temperature, shape);
  });
}

void score_gradient(Stream stream, In rows, In grad_scores, In weight, In bias, In summary, Out grad_weight,
                    Out grad_bias, Out grad_summary) {
  const int shares = grad_weight.size(0), groups = ceil_div(weight.size(0), kGradientUnits);
  const ScoringGradients out{matrices<float>(grad_weight), data<float>(grad_bias), data<float>(grad_summary)};
  with_product_type(rows, [&](auto product_type) {
    using T = decltype(product_type);
    launch<score_gradient_kernel<T>>(stream, grid_with<ScoreGradientShared<T>>(shares, kThreads, groups), data<T>(rows),
                                     data<float>(grad_scores), scoring<T>(weight, bias), data<float>(summary), out,
                                     rows_shape(rows));
  });
}

void score_tokens(Stream stream, In tokens, In queries, Out normalised, Out scales, Out scores, float eps) {
  with_product_type(queries, [&](auto product_type) {
    using T = decltype(product_type);
    with_type<T, float>(tokens, [&](auto token_type) {
      using X = decltype(token_type);
      launch<score_tokens_kernel<T, X>>(stream, dots_grid<T>(scores), matrices<const X>(tokens),
                                        matrices<const T>(queries), matrices<T>(normalised), data<float>(scales),
                                        matrices<float>(scores), eps);
    });
  });
}

void stripe_softmax(Stream stream, In scores, Out weights, int length, const std::vector<int>& stripes) {
  const StripesShape shape = stripes_shape(scores, length, stripes);
  const Grid grid{dim3(ceil_div(shape.queries, kWarps)), kThreads, 0};
  with_product_type(weights, [&](auto product_type) {
    using T = decltype(product_type);
    launch<stripe_softmax_kernel<T>>(stream, grid, data<float>(scores), data<T>(weights), shape);
  });
}

void token_sums(Stream stream, In normalised, In weights, Out sums) {
  const int blocks = product({sums.size(0), ceil_div(sums.size(2), kSumsChannels)});
  const int groups = ceil_div(sums.size(1), kSumsRows);
  with_product_type(normalised, [&](auto product_type) {
    using T = decltype(product_type);
    launch<token_sums_kernel<T>>(stream, grid_with<SumsShared<T>>(blocks, kSumsThreads, groups),
                                 matrices<const T>(normalised), matrices<const T>(weights), matrices<T>(sums));
  });
}

void token_dots(Stream stream, In normalised, In vectors, Out dots) {
  with_product_type(normalised, [&](auto product_type) {
    using T = decltype(product_type);
    launch<token_dots_kernel<T>>(stream, dots_grid<T>(dots), matrices<const T>(normalised), matrices<const T>(vectors),
                                 matrices<float>(dots));
  });
}

void stripe_softmax_gradient(Stream stream, In scores, In grad_weights, Out grad_scores, Out terms, int length,
                             const std::vector<int>& stripes) {
  const StripesShape shape = stripes_shape(scores, length, stripes);
  const Grid grid = grid_with<NormShares>(shape.queries / shape.heads, smaller(shape.heads, kMaxHeadWarps) * kWarp);
  with_product_type(grad_scores, [&](auto product_type) {
    using T = decltype(product_type);
    launch<stripe_softmax_gradient_kernel<T>>(stream, grid, data<float>(scores), data<float>(grad_weights),
                                              data<T>(grad_scores), data<float>(terms), shape);
  });
}

void token_gradient(Stream stream, In normalised, In scales, In terms, In weights, In grad_scores, In grad_out,
                    In queries, Out grad_tokens, Out grad_queries) {
  const int blocks = product({normalised.size(0), ceil_div(normalised.size(2), kBackwardChannels)});
  const bool holds_queries = queries.size(1) <= kMaxHeldQueries;
  with_product_type(normalised, [&](auto product_type) {
    using T = decltype(product_type);
    TokenGradientInputs<T> in{};
    in.normalised = matrices<const T>(normalised);
    in.weights = matrices<const T>(weights);
    in.grad_scores = matrices<const T>(grad_scores);
    in.grad_out = matrices<const T>(grad_out);
    in.queries = matrices<const T>(queries);
    in.terms = {data<float>(terms), 2 * terms.size(1), terms.size(3)};
    in.scales = data<float>(scales);
    const Matrix<T> held = holds_queries ? matrices<T>(grad_queries) : Matrix<T>{};
    with_type<T, float>(grad_tokens, [&](auto token_type) {
      using X = decltype(token_type);
      launch<token_gradient_kernel<T, X>>(stream, grid_with<TokenGradientShared<T>>(blocks, kThreads), in,
                                          matrices<X>(grad_tokens), held);
    });
  });
  if (!holds_queries) token_sums(stream, normalised, grad_scores, grad_queries);
}

void cosine_pool(Stream stream, In x, Out out, Out logits, float min_norm) {
  with_product_type(x, [&](auto type) {
    using T = decltype(type);
    launch<cosine_pool_kernel<T>>(stream, pooling_grid(x), data<T>(x), data<T>(out), data<float>(logits), min_norm,
                                  clip_shape(x));
  });
}

void cosine_pool_gradient(Stream stream, In x, In logits, In grad_out, Out grad_x, float min_norm) {
  with_product_type(x, [&](auto type) {
    using T = decltype(type);
    launch<cosine_pool_gradient_kernel<T>>(stream, pooling_grid(x), data<T>(x), data<float>(logits), data<T>(grad_out),
                                           data<T>(grad_x), min_norm, clip_shape(x));
  });
}
