// Vector access, warp reductions and 16 x 16 matrix products, for float, __half and __nv_bfloat16.
#pragma once

constexpr int kWarp = 32;
constexpr int kWarps = 4;  // in every kernel's block
constexpr int kThreads = kWarps * kWarp;
constexpr int kMinBlocks = 3;  // per multiprocessor; left to aim higher, ptxas spills
constexpr int kTile = 16;
constexpr int kVector = 8;  // elements: 16 bytes of half precision
constexpr unsigned kAllLanes = 0xffffffffu;

// A shared-memory row of `columns`, padded by 16 bytes so that successive rows fall in different banks.
template <class T>
__host__ __device__ constexpr int stride_for(int columns) {
  return columns + 16 / static_cast<int>(sizeof(T));
}
constexpr int kScratchStride = stride_for<float>(kTile);

__device__ inline int lane_index() { return threadIdx.x % kWarp; }
__device__ inline int warp_index() { return threadIdx.x / kWarp; }
__device__ inline float relu(float x) { return x < 0.f ? 0.f : x; }  // unlike fmaxf, this keeps NaN

template <class T, int N = kVector>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

// Moves N elements as plain words, which the compiler turns into single wide loads and stores.
template <int N = kVector, class T>
__device__ inline void copy_vector(T* to, const T* from) {
  constexpr int kBytes = sizeof(T) * N;
  using Word = std::conditional_t<kBytes % 16 == 0, uint4, uint2>;
#pragma unroll
  for (int i = 0; i < kBytes / static_cast<int>(sizeof(Word)); ++i) {
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
  }
}

template <class T>
__device__ inline void load_vector(float (&values)[kVector], const T* from) {
  Pack<T> pack;
  copy_vector(pack.at, from);
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] = static_cast<float>(pack.at[i]);
}

template <class T>
__device__ inline void store_vector(T* to, const float (&values)[kVector]) {
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < kVector; ++i) pack.at[i] = static_cast<T>(values[i]);
  copy_vector(to, pack.at);
}

template <class T>
__device__ inline void zero_vector(T* to) {
  const float zeros[kVector] = {};
  store_vector(to, zeros);
}

// Sums over aligned groups of `Lanes` lanes. Every lane of the warp must call it.
template <int Lanes = kWarp>
__device__ inline float lane_sum(float value) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

__device__ inline float lane_max(float value) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// In a 16 x 16 tile that a warp works on by hand, a lane has one vector: half of a row.
__device__ inline int tile_row() { return lane_index() / 2; }
__device__ inline int tile_column() { return lane_index() % 2 * kVector; }

enum Layout { kPlain, kTransposed };

// A warp's 16 x 16 fp32 sum of products, on tensor cores. Operands are row-major tiles on 32-byte boundaries.
template <class T>
class Product {
 public:
  __device__ Product() { nvcuda::wmma::fill_fragment(total_, 0.f); }

  template <Layout A, Layout B>
  __device__ void add(const T* a, int a_stride, const T* b, int b_stride) {
    using namespace nvcuda::wmma;
    fragment<matrix_a, kTile, kTile, kTile, T, std::conditional_t<A == kPlain, row_major, col_major>> left;
    fragment<matrix_b, kTile, kTile, kTile, T, std::conditional_t<B == kPlain, row_major, col_major>> right;
    load_matrix_sync(left, a, a_stride);
    load_matrix_sync(right, b, b_stride);
    mma_sync(total_, left, right, total_);
  }

  __device__ void store(float* to, int stride) const {
    nvcuda::wmma::store_matrix_sync(to, total_, stride, nvcuda::wmma::mem_row_major);
  }

 private:
  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, kTile, kTile, kTile, float> total_;
};

// Tensor cores would round fp32 operands to TF32, so these are multiplied on the ordinary cores.
template <>
class Product<float> {
 public:
  template <Layout A, Layout B>
  __device__ void add(const float* a, int a_stride, const float* b, int b_stride) {
    const int row = tile_row(), first = tile_column();
#pragma unroll 2
    for (int k = 0; k < kTile; ++k) {
      const float left = A == kPlain ? a[row * a_stride + k] : a[k * a_stride + row];
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        total_[i] += left * (B == kPlain ? b[k * b_stride + first + i] : b[(first + i) * b_stride + k]);
      }
    }
  }

  __device__ void store(float* to, int stride) const { store_vector(to + tile_row() * stride + tile_column(), total_); }

 private:
  float total_[kVector] = {};
};

// Hands each lane its vector of `product`, through the warp's `scratch` tile: a fragment's own layout is opaque.
template <class T>
__device__ inline void unpack(float (&values)[kVector], const Product<T>& product, float* scratch) {
  product.store(scratch, kScratchStride);
  __syncwarp();
  load_vector(values, scratch + tile_row() * kScratchStride + tile_column());
  __syncwarp();
}
