// Everything that only a GPU can do. The tests' emulator has a model of each of these functions.
#pragma once

// The block's dynamic shared memory.
template <class Shared>
__device__ inline Shared& shared_memory() {
  extern __shared__ uint4 memory[];
  return *reinterpret_cast<Shared*>(memory);
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Unlike fmaxf this keeps NaN, and unlike a comparison it is one instruction.
__device__ inline float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// If `wanted`, starts to copy 16 bytes from global to shared memory, or, unless `live`, to write zeros and read
// nothing. Behind a branch instead, each copy would work out its addresses from scratch.
__device__ inline void copy_async(void* to, const void* from, bool live, bool wanted = true) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %3, 0;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, %2; }"
      :
      : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(live ? 16 : 0), "r"(wanted ? 1 : 0)
      : "memory");
}

// Makes a group of the copies that this thread has started since its last group.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest `Pending` of this thread's groups. Other threads see the data after a barrier.
template <int Pending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(Pending) : "memory");
}

// Loads four 8 x 8 matrices of 16-bit elements. Lane 8 * m + r names row r of matrix m, and words[m] of lane
// 4 * r + c receives columns 2 * c and 2 * c + 1 of row r of that matrix, or of its transpose.
template <bool Transpose>
__device__ inline void load_matrices(uint32_t (&words)[4], const void* row) {
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// sums (16 x 8) += a (16 x 16) @ b (16 x 8), in the fragments of mma.m16n8k16.
template <class T>
__device__ inline void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
  if constexpr (std::is_same_v<T, __half>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
  }
}
