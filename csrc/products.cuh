// A warp's 16 x 16 x 16 matrix products. Half precision runs on tensor cores. They would round fp32 to TF32, so that
// runs on the ordinary cores, into the same layout of sums.
#pragma once

#include "tiles.cuh"

enum Side { kLeft, kRight };

// Which way the summed index runs in a tile: along a row, or down a column.
enum Summed { kAlong, kDown };

// One factor of a product: the 16 x 16 elements of a tile from (row, column).
template <class T, Side S>
struct Operand {
  uint32_t words[4];

  template <Summed Way, int Rows, int Columns>
  __device__ void load(const Tile<T, Rows, Columns>& tile, int row, int column) {
    // The left fragment's four words step first along the kept index, and the right one's along the summed index.
    const int matrix = lane_index() / 8;
    const int kept = (S == kLeft ? matrix % 2 : matrix / 2) * 8, summed = (S == kLeft ? matrix / 2 : matrix % 2) * 8;
    const int down = Way == kAlong ? kept : summed, along = Way == kAlong ? summed : kept;
    load_matrices<Way == kDown>(words, &tile.at[row + down + lane_index() % 8][column + along]);
  }
};

template <Side S>
struct Operand<float, S> {
  const float* corner;
  int kept_step, summed_step;

  template <Summed Way, int Rows, int Columns>
  __device__ void load(const Tile<float, Rows, Columns>& tile, int row, int column) {
    corner = &tile.at[row][column];
    kept_step = Way == kAlong ? tile.kStride : 1;
    summed_step = Way == kAlong ? 1 : tile.kStride;
  }
  __device__ float operator()(int kept, int summed) const { return corner[kept * kept_step + summed * summed_step]; }
};

template <Side S, Summed Way, class T, int Rows, int Columns>
__device__ inline Operand<T, S> operand(const Tile<T, Rows, Columns>& tile, int row, int column) {
  Operand<T, S> loaded;
  loaded.template load<Way>(tile, row, column);
  return loaded;
}

// Four neighbouring sums of one row.
struct Run {
  int row, column;
  float values[4];
};

// A 16 x 16 tile of fp32 sums. A lane has those in rows row(0), row(1) and columns column(0) to column(3).
class Sums {
 public:
  static constexpr int kRows = 2, kColumns = 4;
  __device__ static int row(int r) { return lane_index() / 4 + r * 8; }
  __device__ static int column(int c) { return lane_index() % 4 * 2 + c % 2 + c / 2 * 8; }
  // Add up the lanes that share a row, or a column.
  __device__ static float along_row(float value) { return lane_sum<4>(value); }
  __device__ static float down_column(float value) { return lane_sum<8, 4>(value); }

  __device__ float& operator()(int r, int c) { return halves_[c / 2][r * 2 + c % 2]; }
  __device__ float operator()(int r, int c) const { return halves_[c / 2][r * 2 + c % 2]; }

  // Calls visit(r, c) for each of a lane's sums.
  template <class Visit>
  __device__ static void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) visit(i / kColumns, i % kColumns);
  }

  template <class T>
  __device__ void add(const Operand<T, kLeft>& left, const Operand<T, kRight>& right) {
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll 2
      for (int k = 0; k < kTile; ++k)
        each([&](int r, int c) { (*this)(r, c) += left(row(r), k) * right(column(c), k); });
    } else {
      multiply_add<T>(halves_[0], left.words, right.words[0], right.words[1]);
      multiply_add<T>(halves_[1], left.words, right.words[2], right.words[3]);
    }
  }

  // Neighbouring lanes trade pairs, so that their stores are twice as wide and fill whole 32-byte sectors.
  __device__ Run run(int r) const {
    const bool odd = lane_index() % 2;
    Run run{row(r), odd ? column(2) - 2 : column(0), {}};
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const float near = (*this)(r, c), far = (*this)(r, c + 2);
      const float traded = __shfl_xor_sync(kAllLanes, odd ? near : far, 1);
      run.values[c] = odd ? traded : near;
      run.values[c + 2] = odd ? far : traded;
    }
    return run;
  }

  // Leaves out what lies past the matrix's edges.
  template <class T>
  __device__ void store(const Matrix<T>& to, int first_row, int first_column) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const Run own = run(r);
      const int row = first_row + own.row, column = first_column + own.column;
      if (row < to.rows && column < to.columns) store_vector(to.row(row) + column, own.values);
    }
  }

 private:
  float halves_[2][4] = {};  // the accumulators of two mma instructions, side by side
};

// Turns sums into the left factor of the next product. In half precision each lane already has the right ones.
template <class T>
struct Relay {
  __device__ Operand<T, kLeft> operator()(const Sums& sums) {
    Operand<T, kLeft> left;
#pragma unroll
    for (int i = 0; i < 4; ++i) left.words[i] = round_pair<T>(sums(i % 2, i / 2 * 2), sums(i % 2, i / 2 * 2 + 1));
    return left;
  }
};

template <>
struct Relay<float> {
  Tile<float, kTile, kTile> tile;

  __device__ Operand<float, kLeft> operator()(const Sums& sums) {
    __syncwarp();
    Sums::each([&](int r, int c) { tile.at[Sums::row(r)][Sums::column(c)] = sums(r, c); });
    __syncwarp();
    return operand<kLeft, kAlong>(tile, 0, 0);
  }
};
