// What crosses from Python to the launchers. Nothing here depends on libtorch, so no torch release can break the ABI.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

enum class DType { kFloat, kHalf, kBFloat16, kInt64 };

// Contiguous, and aligned to 32 bytes.
struct Tensor {
  void* data;
  DType dtype;
  std::vector<int64_t> shape;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  int size(int dimension) const { return static_cast<int>(shape.at(dimension)); }
};

// A kernel's tensors and then its numbers, each in the order of docs/kernels.md.
struct Call {
  std::string kernel;
  std::vector<Tensor> tensors;
  std::vector<double> numbers;
  void* stream;
};

void launch_on(int device, const Call& call);
std::optional<std::string> device_refusal(int device);
std::optional<std::string> shape_refusal(const std::string& op, const std::vector<int64_t>& sizes);
