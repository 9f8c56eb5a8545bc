// Serves kernel calls over a pipe. Each tensor gets an allocation of exactly its size, for ASan to guard.
//
// A request is a line "kernel descending tensors numbers", then each tensor's dtype, rank and shape, then the numbers;
// after it come the tensors' bytes. The reply is their bytes after the launch.
#include <iostream>

#include "call.h"
#include "emulator.h"

namespace {
#include "launchers.cuh"
}

int main() {
  std::ios::sync_with_stdio(false);
  Call call{};
  for (size_t tensors, numbers; std::cin >> call.kernel >> emulator::descending >> tensors >> numbers;) {
    call.tensors.assign(tensors, {});
    call.numbers.assign(numbers, 0);
    std::vector<size_t> bytes;
    for (Tensor& tensor : call.tensors) {
      int dtype, rank;
      std::cin >> dtype >> rank;
      tensor.dtype = static_cast<DType>(dtype);
      tensor.shape.resize(rank);
      bytes.push_back(tensor.dtype == DType::kInt64 ? 8 : tensor.dtype == DType::kFloat ? 4 : 2);
      for (int64_t& size : tensor.shape) std::cin >> size, bytes.back() *= size;
      emulator::require(posix_memalign(&tensor.data, 32, bytes.back()) == 0, "out of memory");
    }
    for (double& number : call.numbers) std::cin >> number;
    std::cin.ignore();
    for (size_t i = 0; i < tensors; ++i) std::cin.read(call.tensors[i].as<char>(), bytes[i]);
    dispatch(call);
    for (size_t i = 0; i < tensors; ++i) std::cout.write(call.tensors[i].as<char>(), bytes[i]), free(call.tensors[i].data);
    std::cout.flush();
  }
}
