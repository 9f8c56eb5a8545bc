// CAP's hidden layer, relu(weight . patch + bias), for 16 units and one window at a time.
#pragma once

#include "products.cuh"

constexpr int kValueTiles = kMaxValues / kTile;

// The first needs no check at run time.
__device__ inline bool has_tile(int k, int values) { return k == 0 || k * kTile < values; }

template <class T>
struct Scoring {
  Matrix<const T> weight;  // (hidden units, values)
  const float* bias;

  __host__ __device__ int hidden() const { return weight.rows; }
};

// 16 rows of a tile, patches or units, with all their values.
template <class T, Side S>
struct Factors {
  Operand<T, S> tiles[kValueTiles] = {};

  template <int Rows>
  __device__ void load(const Tile<T, Rows, kMaxValues>& tile, int first_row, int values) {
#pragma unroll
    for (int k = 0; k < kValueTiles; ++k) {
      // An fp32 operand is only an address, and must be a constant one to stay out of registers.
      if (std::is_same_v<T, float> || has_tile(k, values)) tiles[k].template load<kAlong>(tile, first_row, k * kTile);
    }
  }
};

template <class T>
__device__ inline void add_products(Sums& sums, const Factors<T, kLeft>& left, const Factors<T, kRight>& right,
                                    int values) {
#pragma unroll
  for (int k = 0; k < kValueTiles; ++k) {
    if (has_tile(k, values)) sums.add(left.tiles[k], right.tiles[k]);
  }
}

// The scoring weights of `Count` units in shared memory.
template <class T, int Count>
struct UnitsTile {
  Tile<T, Count, kMaxValues> weight;
  alignas(16) float bias[Count];

  __device__ void prefetch_from(const Scoring<T>& scoring, int first) {
    prefetch<kThreads>(weight, scoring.weight, first, 0);
    if (warp_index() == 0) prefetch_values(bias, scoring.bias + first, scoring.hidden() - first);
  }
};

// 16 of those units in a warp's registers.
template <class T>
class Units {
 public:
  template <int Count>
  __device__ Units(const UnitsTile<T, Count>& tile, int first, int values) : values_(values) {
    weight_.load(tile.weight, first, values);
#pragma unroll
    for (int r = 0; r < Sums::kRows; ++r) bias_[r] = tile.bias[first + Sums::row(r)];
  }

  // (unit, patch)
  __device__ Sums operator()(const Factors<T, kRight>& patches) const {
    Sums active;
    Sums::each([&](int r, int c) { active(r, c) = bias_[r]; });
    add_products(active, weight_, patches, values_);
    Sums::each([&](int r, int c) { active(r, c) = relu(active(r, c)); });
    return active;
  }

 private:
  Factors<T, kLeft> weight_;
  float bias_[Sums::kRows];
  int values_;
};
