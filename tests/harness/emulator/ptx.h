// Models of the functions in csrc/ptx.cuh, after the PTX ISA's descriptions of cp.async, ldmatrix and mma.m16n8k16.
//
// Not modelled: bank conflicts, and how tensor cores round within a product.
#pragma once

#include "emulator.h"

namespace emulator {

inline void require_shared_vector(const void* pointer) {
  const char* first = static_cast<const char*>(pointer);
  require(first >= shared.data() && first + 16 <= shared.data() + shared.size(), "an address outside shared memory");
  require(reinterpret_cast<uintptr_t>(pointer) % 16 == 0, "a misaligned address in shared memory");
}

// The ISA's groupID and threadID_in_group.
inline int group() { return lane() / 4; }
inline int in_group() { return lane() % 4; }

}  // namespace emulator

template <class Shared>
Shared& shared_memory() {
  emulator::require(sizeof(Shared) <= emulator::shared.size(), "the launch has too little shared memory");
  return *reinterpret_cast<Shared*>(emulator::shared.data());
}

inline float relu(float x) { return x < 0.f ? 0.f : x; }

// A real copy lands at any time between its start and its wait. This one spoils its target at the start, and fills it
// at the wait, so that both a reader of the old data and an early reader of the new get NaN.
inline void copy_async(void* to, const void* from, bool live, bool wanted = true) {
  using namespace emulator;
  if (!wanted) return;
  require_shared_vector(to);
  require(reinterpret_cast<uintptr_t>(from) % 16 == 0, "a misaligned source of cp.async");
  Copies& own = copies[threadIdx.x];
  Copy copy{to, {}, own.groups};
  if (live) std::memcpy(copy.bytes, from, sizeof(copy.bytes));
  own.pending.push_back(copy);
  std::memset(to, kPoison, sizeof(copy.bytes));
}

inline void commit_copies() { ++emulator::copies[threadIdx.x].groups; }

template <int Pending>
void wait_for_copies() {
  auto& [pending, groups] = emulator::copies[threadIdx.x];
  for (; !pending.empty() && pending.front().group < groups - Pending; pending.pop_front()) {
    std::memcpy(pending.front().to, pending.front().bytes, sizeof(pending.front().bytes));
  }
}

// A lane reads its row before the exchange, so that the exchange does not stand in for a missing barrier.
template <bool Transpose>
void load_matrices(uint32_t (&words)[4], const void* row) {
  using namespace emulator;
  struct Row {
    uint16_t at[8];
  } own;
  require_shared_vector(row);
  std::memcpy(&own, row, sizeof(own));
  const Row* rows = exchange(own);
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto element = [&](int r, int c) -> uint32_t {
      return Transpose ? rows[8 * matrix + c].at[r] : rows[8 * matrix + r].at[c];
    };
    words[matrix] = element(group(), 2 * in_group()) | element(group(), 2 * in_group() + 1) << 16;
  }
}

namespace emulator {

// A lane's a0 to a7 and b0 to b3.
struct Fragments {
  float a[8], b[4];
};

// a_i is at row groupID, + 8 for i = 2, 3, 6, 7; and column 2 * threadID_in_group + i % 2, + 8 for i >= 4.
// b_i is at row 2 * threadID_in_group + i % 2, + 8 for i >= 2; and column groupID.
UNWATCHED inline float dot(const Fragments* lanes, int row, int column) {
  float total = 0.f;
  for (int k = 0; k < 16; ++k) {
    const float a = lanes[row % 8 * 4 + k % 8 / 2].a[k / 8 * 4 + row / 8 * 2 + k % 2];
    total += a * lanes[column * 4 + k % 8 / 2].b[k / 8 * 2 + k % 2];
  }
  return total;
}

// The element with the lower index is in a word's low bits.
template <class T>
UNWATCHED void widen(float* pair, uint32_t word) {
  T halves[2];
  std::memcpy(halves, &word, sizeof(word));
  pair[0] = static_cast<float>(halves[0]);
  pair[1] = static_cast<float>(halves[1]);
}

}  // namespace emulator

// c_i is at row groupID, + 8 for i >= 2; and column 2 * threadID_in_group + i % 2.
template <class T>
void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
  using namespace emulator;
  Fragments own;
  for (int i = 0; i < 4; ++i) widen<T>(own.a + 2 * i, a[i]);
  widen<T>(own.b, b_low);
  widen<T>(own.b + 2, b_high);
  const Fragments* lanes = exchange(own);
  for (int i = 0; i < 4; ++i) sums[i] += dot(lanes, group() + i / 2 * 8, 2 * in_group() + i % 2);
}
