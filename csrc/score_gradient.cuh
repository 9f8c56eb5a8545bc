// The gradients of CAP's scoring weights and summary, from those of the sorted scores. The hidden layer is computed
// again, since storing it would take four times the video's memory.
#pragma once

#include "hidden.cuh"
#include "windows.cuh"

constexpr int kGradientUnits = kWarps * kTile;  // in a block
constexpr int kGradientFrames = kWarps;         // in a stage; a warp fetches one frame's grad_scores
constexpr int kGradientStages = 3;

template <class T>
struct ScoreGradientShared {
  struct Stage {
    Tile<T, kGradientFrames * kPatches, kMaxValues> patches;
    alignas(16) float grad_scores[kGradientFrames][kPatches];
    alignas(16) float summary[kGradientUnits];
  } stages[kGradientStages];
  UnitsTile<T, kGradientUnits> units;
  Relay<T> relays[kWarps];
};

struct ScoringGradients {
  Matrix<float> weight;  // one for each share
  float *bias, *summary;
};

// The grid is (shares, groups of units). A block sums its share of the (clip, window) pairs; a warp has 16 units.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    score_gradient_kernel(const T* __restrict__ rows, const float* __restrict__ grad_scores, Scoring<T> scoring,
                          const float* __restrict__ summary, ScoringGradients out, RowsShape shape) {
  auto& shared = shared_memory<ScoreGradientShared<T>>();
  const int warp = warp_index(), hidden = scoring.hidden(), block_unit = blockIdx.y * kGradientUnits;
  const int first_unit = block_unit + warp * kTile;
  const int share = blockIdx.x, shares = gridDim.x, pairs = shape.clips * shape.windows;
  const int groups = ceil_div(shape.length, kGradientFrames);
  const bool busy = first_unit < hidden;

  shared.units.prefetch_from(scoring, block_unit);
  commit_copies();
  Pipeline pipeline(shared.stages, ceil_div(pairs - share, shares) * groups, [&](auto& stage, int step) {
    const int pair = share + step / groups * shares, start = step % groups * kGradientFrames;
    const int count = smaller(kGradientFrames, shape.length - start);
    const int64_t window = shape.window(pair / shape.windows, start, pair % shape.windows);
    prefetch<kThreads>(stage.patches, SortedPatches(rows, shape, window, count, shape.windows), 0, 0, count * kPatches);
    if (warp < count)
      prefetch_values(stage.grad_scores[warp], grad_scores + (window + warp * shape.windows) * kPatches);
    if (warp == 0) {
      prefetch_values(stage.summary, summary + static_cast<int64_t>(pair) * hidden + block_unit, hidden - block_unit);
    }
  });
  wait_for_copies<kGradientStages - 1>();
  __syncthreads();
  const Units<T> units(shared.units, warp * kTile, shape.values);

  Sums grad_weight[kValueTiles];
  float grad_bias[Sums::kRows] = {};
  for (int pair = share; pair < pairs; pair += shares) {
    float grad_summary[Sums::kRows] = {};
    for (int start = 0; start < shape.length; start += kGradientFrames) {
      const auto& stage = pipeline.next();
      if (!busy) continue;
      const float compared[] = {stage.summary[warp * kTile + Sums::row(0)], stage.summary[warp * kTile + Sums::row(1)]};
      for (int t = 0; t < smaller(kGradientFrames, shape.length - start); ++t) {
        Factors<T, kRight> patches;
        patches.load(stage.patches, t * kPatches, shape.values);
        const Sums active = units(patches);
        Sums grad_hidden;
        Sums::each([&](int r, int c) {
          const float grad = stage.grad_scores[t][Sums::column(c)];
          grad_summary[r] += active(r, c) * grad;
          grad_hidden(r, c) = active(r, c) > 0.f ? grad * compared[r] : 0.f;
          grad_bias[r] += grad_hidden(r, c);
        });
        const Operand<T, kLeft> left = shared.relays[warp](grad_hidden);
#pragma unroll
        for (int k = 0; k < kValueTiles; ++k) {
          if (!has_tile(k, shape.values)) break;
          grad_weight[k].add(left, operand<kRight, kDown>(stage.patches, t * kPatches, k * kTile));
        }
      }
    }
#pragma unroll
    for (int r = 0; r < Sums::kRows; ++r) {
      const float total = Sums::along_row(grad_summary[r]);
      if (busy && Sums::column(0) == 0)
        out.summary[static_cast<int64_t>(pair) * hidden + first_unit + Sums::row(r)] = total;
    }
  }

  if (!busy) return;
#pragma unroll
  for (int r = 0; r < Sums::kRows; ++r) {
    const float total = Sums::along_row(grad_bias[r]);
    if (Sums::column(0) == 0) out.bias[static_cast<int64_t>(share) * hidden + first_unit + Sums::row(r)] = total;
  }
#pragma unroll
  for (int k = 0; k < kValueTiles; ++k) grad_weight[k].store(out.weight[share], first_unit, k * kTile);
}
