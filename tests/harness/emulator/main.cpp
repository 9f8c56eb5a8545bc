// Serves calls of the launchers over a pipe. Each tensor gets an allocation of exactly its size, for ASan to guard.
//
// A request is "launcher descending" and then the arguments, each ended by a newline: a number; a count and that many
// numbers; or a tensor's dtype, size in bytes, rank and shape, which its bytes follow.
// The reply is a line with the number of blocks in each launch, and then the tensors' bytes.
#include <iostream>
#include <map>
#include <tuple>

#include "ptx.h"
// The launchers need the models before them.
#include "launchers.cuh"

namespace {

const std::map<std::string, DType> kDTypes = {
    {"torch.float32", DType::kFloat}, {"torch.float16", DType::kHalf}, {"torch.bfloat16", DType::kBFloat16},
    {"torch.int64", DType::kInt64},   {"torch.uint8", DType::kUInt8},
};

std::vector<std::span<char>> allocations;

template <class T>
T next() {
  T value{};
  emulator::require(static_cast<bool>(std::cin >> value), "the arguments do not fit the launcher");
  return value;
}

template <>
std::vector<int> next() {
  std::vector<int> values(next<size_t>());
  for (int& value : values) value = next<int>();
  return values;
}

template <>
Tensor next() {
  Tensor tensor{};
  tensor.dtype = kDTypes.at(next<std::string>());
  const size_t bytes = next<size_t>(), rank = next<size_t>();
  for (size_t i = 0; i < rank; ++i) tensor.shape.at(i) = next<int64_t>();
  emulator::require(posix_memalign(&tensor.data, 32, bytes) == 0, "out of memory");
  allocations.emplace_back(static_cast<char*>(tensor.data), bytes);
  std::cin.ignore().read(allocations.back().data(), bytes);
  return tensor;
}

template <class... Parameters>
std::function<void()> served(void (*launcher)(Stream, Parameters...)) {
  // Braces evaluate from left to right.
  return [=] { std::apply(launcher, std::tuple{Stream{}, next<std::decay_t<Parameters>>()...}); };
}

#define SERVED(launcher) {#launcher, served(launcher)}

const std::map<std::string, std::function<void()>> kLaunchers = {
    SERVED(summarise),      SERVED(partition),    SERVED(softsort_gradient),
    SERVED(score_gradient), SERVED(score_tokens), SERVED(stripe_softmax),
    SERVED(token_sums),     SERVED(token_dots),   SERVED(stripe_softmax_gradient),
    SERVED(token_gradient), SERVED(cosine_pool),  SERVED(cosine_pool_gradient),
};

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  for (std::string name; std::cin >> name >> emulator::descending;) {
    kLaunchers.at(name)();
    for (const Grid& grid : emulator::grids) std::cout << grid.blocks.x * grid.blocks.y * grid.blocks.z << ' ';
    std::cout << '\n';
    for (const std::span<char> bytes : allocations) std::cout.write(bytes.data(), bytes.size()), free(bytes.data());
    std::cout.flush();
    emulator::grids.clear();
    allocations.clear();
  }
}
