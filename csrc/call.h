// What crosses from Python to the launchers. Nothing here depends on libtorch, so no torch release can break the ABI.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

// The shapes that the kernels cover. Python words the refusals.
constexpr int kPatches = 16;        // in a window
constexpr int kPatchRun = 4;        // a patch's width is a multiple of this
constexpr int kTile = 16;           // and its values and the hidden units of this: the side of a product
constexpr int kMaxValues = 64;      // in a patch
constexpr int kWidthMultiple = 64;  // of attention's tokens
constexpr int kMaxGranularities = 8;
constexpr int kVector = 8;  // 16 bytes of half precision; the pooled width is a multiple of this
constexpr int kMaxPoolWidth = 1024;

enum class DType { kFloat, kHalf, kBFloat16, kInt64, kUInt8 };

// Contiguous, and aligned to 32 bytes.
struct Tensor {
  void* data;
  DType dtype;
  std::array<int64_t, 7> shape;

  int size(int dimension) const {
    if (shape.at(dimension) > INT32_MAX) throw std::length_error("a tensor has a side of 2^31 or more");
    return static_cast<int>(shape[dimension]);
  }
};

struct Stream {
  int device;
  void* handle;
};

std::optional<std::string> device_refusal(int device);

// One launcher for each kernel. docs/kernels.md has their contracts.
using In = const Tensor&;
using Out = const Tensor&;

void summarise(Stream stream, In frames, In weight, In bias, Out means, Out summary, int patch_height, int patch_width,
               int window_height, int window_width);
void partition(Stream stream, In frames, In weight, In bias, In summary, Out rows, Out order, Out scores,
               int patch_height, int patch_width, int window_height, int window_width);
void softsort_gradient(Stream stream, In rows, In grad_rows, In order, In scores, Out grad_scores, float temperature);
void score_gradient(Stream stream, In rows, In grad_scores, In weight, In bias, In summary, Out grad_weight,
                    Out grad_bias, Out grad_summary);

void score_tokens(Stream stream, In tokens, In queries, Out normalised, Out scales, Out scores, float eps);
void stripe_softmax(Stream stream, In scores, Out weights, int length, const std::vector<int>& stripes);
void token_sums(Stream stream, In normalised, In weights, Out sums);
void token_dots(Stream stream, In normalised, In vectors, Out dots);
void stripe_softmax_gradient(Stream stream, In scores, In grad_weights, Out grad_scores, Out terms, int length,
                             const std::vector<int>& stripes);
void token_gradient(Stream stream, In normalised, In scales, In terms, In weights, In grad_scores, In grad_out,
                    In queries, Out grad_tokens, Out grad_queries);

void cosine_pool(Stream stream, In x, Out out, Out logits, float min_norm);
void cosine_pool_gradient(Stream stream, In x, In logits, In grad_out, Out grad_x, float min_norm);
