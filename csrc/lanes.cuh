// A thread's wide loads and stores, and a warp's reductions.
#pragma once

constexpr int kWarp = 32;
constexpr int kWarps = 4;  // in a block, unless its kernel says otherwise
constexpr int kThreads = kWarps * kWarp;
constexpr int kMinBlocks = 3;  // per multiprocessor; left to aim higher, ptxas spills
constexpr unsigned kAllLanes = 0xffffffffu;

// The elements in the widest access, 16 bytes.
template <class T>
constexpr int kWidest = 16 / sizeof(T);

__host__ __device__ constexpr int ceil_div(int count, int step) { return (count + step - 1) / step; }
__host__ __device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }
__device__ inline int lane_index() { return threadIdx.x % kWarp; }
__device__ inline int warp_index() { return threadIdx.x / kWarp; }

// Moves plain words, which the compiler turns into single wide loads and stores.
template <int Bytes>
__device__ inline void copy_bytes(void* to, const void* from) {
  using Word = std::conditional_t<Bytes % 16 == 0, uint4, std::conditional_t<Bytes == 8, uint2, uint32_t>>;
#pragma unroll
  for (int i = 0; i < Bytes / static_cast<int>(sizeof(Word)); ++i) {
    static_cast<Word*>(to)[i] = static_cast<const Word*>(from)[i];
  }
}

// N elements as they lie in memory. They are converted on use, so that a thread can start many loads before it waits.
template <class T, int N>
struct alignas(smaller(sizeof(T) * N, 16)) Packed {
  uint32_t words[sizeof(T) * N / 4] = {};

  __device__ void load(const T* from) { copy_bytes<sizeof(words)>(words, from); }
  __device__ float operator[](int i) const {
    constexpr int kPerWord = 4 / sizeof(T);
    const uint32_t bits = words[i / kPerWord] >> (i % kPerWord * 8 * sizeof(T));
    T element;
    memcpy(&element, &bits, sizeof(T));
    return static_cast<float>(element);
  }
};

// Rounds two values to half precision in one instruction.
template <class T>
__device__ inline uint32_t round_pair(float low, float high) {
  const auto pair = [&] {
    if constexpr (std::is_same_v<T, __half>) {
      return __floats2half2_rn(low, high);
    } else {
      return __floats2bfloat162_rn(low, high);
    }
  }();
  uint32_t word;
  memcpy(&word, &pair, sizeof(word));
  return word;
}

template <class T, int N>
__device__ inline void load_vector(float (&values)[N], const T* from) {
  Packed<T, N> packed;
  packed.load(from);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = packed[i];
}

template <class T, int N>
__device__ inline void store_vector(T* to, const float (&values)[N]) {
  Packed<T, N> packed;
  if constexpr (std::is_same_v<T, float>) {
    memcpy(packed.words, values, sizeof(values));
  } else {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) packed.words[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
  }
  copy_bytes<sizeof(packed.words)>(to, packed.words);
}

// Sums over aligned groups of `Lanes` lanes that lie `Apart`. Every lane of the warp must call it.
template <int Lanes = kWarp, int Apart = 1>
__device__ inline float lane_sum(float value) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step * Apart);
  return value;
}

__device__ inline float lane_max(float value) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}
