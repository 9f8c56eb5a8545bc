// CAP's forward pass: a warp loads one window in a few frames, scores and ranks its patches, and writes them in order.
#pragma once

#include "hidden.cuh"
#include "windows.cuh"

constexpr int kPartitionFrames = 2;  // that share each load of the weights and the summary
constexpr int kPartitionUnits = 64;  // in a stage
constexpr int kPartitionBlocks = 4;  // per multiprocessor

template <class T>
struct PartitionShared {
  struct Stage {
    UnitsTile<T, kPartitionUnits> units;
    alignas(16) float summary[kWarps][kPartitionUnits];
  } stages[2];
  Tile<T, kPatches, kMaxValues> patches[kWarps][kPartitionFrames];
  alignas(16) float scores[kWarps][kPartitionFrames][kPatches];
};

template <class T>
struct Partitioned {
  T* rows;
  int64_t* order;
  float* scores;
};

// The place of this lane's patch in a stable descending sort with NaN first. Its two lanes each count half the others.
__device__ inline int rank_among(const float (&scores)[kPatches]) {
  const int me = own_patch(), first = own_turn() * (kPatches / 2);
  const float mine = scores[me];
  float others[kPatches / 2];
  load_vector(others, scores + first);
  int ahead = 0;
#pragma unroll
  for (int i = 0; i < kPatches / 2; ++i) {
    const float theirs = others[i];
    const bool mine_nan = mine != mine, theirs_nan = theirs != theirs;
    const bool tied = theirs == mine || (mine_nan && theirs_nan);
    ahead += theirs > mine || (theirs_nan && !mine_nan) || (tied && first + i < me);
  }
  return ahead + __shfl_xor_sync(kAllLanes, ahead, 1);
}

// X is the frames' type and T that of the products. A job is a (clip, group of frames, window).
template <class T, class X>
__global__ void __launch_bounds__(kThreads, kPartitionBlocks)
    partition_kernel(const X* __restrict__ frames, Scoring<T> scoring, const float* __restrict__ summary,
                     Partitioned<T> out, FramesShape shape, RowsShape sorted) {
  auto& shared = shared_memory<PartitionShared<T>>();
  const int warp = warp_index(), groups = ceil_div(shape.length, kPartitionFrames);
  // Spare warps and frames repeat the last one and write nothing, since the block's barriers need them.
  const int wanted = blockIdx.x * kWarps + warp, job = smaller(wanted, shape.clips * groups * shape.windows - 1);
  const int within = job % shape.windows, clip = job / shape.windows / groups;
  const int start = job / shape.windows % groups * kPartitionFrames;

  const X* corner = frames + shape.offset(clip, start, within);
  Pixels<X> pixels[kPartitionFrames];
#pragma unroll
  for (int t = 0; t < kPartitionFrames; ++t) {
    pixels[t].load(corner + smaller(t, shape.length - 1 - start) * shape.frame_size(), shape);
  }
  summary += (static_cast<int64_t>(clip) * shape.windows + within) * scoring.hidden();
  Pipeline pipeline(shared.stages, ceil_div(scoring.hidden(), kPartitionUnits), [&](auto& stage, int step) {
    const int first = step * kPartitionUnits;
    stage.units.prefetch_from(scoring, first);
    prefetch_values(stage.summary[warp], summary + first, scoring.hidden() - first);
  });
#pragma unroll
  for (int t = 0; t < kPartitionFrames; ++t)
    store_patch(shared.patches[warp][t].at[own_patch()], shape.values, pixels[t]);
  __syncwarp();

  Factors<T, kRight> patches[kPartitionFrames];
#pragma unroll
  for (int t = 0; t < kPartitionFrames; ++t) patches[t].load(shared.patches[warp][t], 0, shape.values);
  float scores[kPartitionFrames][Sums::kColumns] = {};
  for (int first = 0; first < scoring.hidden(); first += kPartitionUnits) {
    const auto& stage = pipeline.next();
    for (int unit = 0; job == wanted && unit < smaller(kPartitionUnits, scoring.hidden() - first); unit += kTile) {
      const Units<T> units(stage.units, unit, shape.values);
      const float compared[] = {stage.summary[warp][unit + Sums::row(0)], stage.summary[warp][unit + Sums::row(1)]};
#pragma unroll
      for (int t = 0; t < kPartitionFrames; ++t) {
        const Sums active = units(patches[t]);
        // An explicit fma rounds every column alike, so that equal patches tie.
        Sums::each([&](int r, int c) { scores[t][c] = fmaf(active(r, c), compared[r], scores[t][c]); });
      }
    }
  }
  if (job != wanted) return;

#pragma unroll
  for (int t = 0; t < kPartitionFrames; ++t) {
    if (start + t >= shape.length) break;
#pragma unroll
    for (int c = 0; c < Sums::kColumns; ++c) {
      const float score = Sums::down_column(scores[t][c]);
      if (Sums::row(0) == 0) shared.scores[warp][t][Sums::column(c)] = score;
    }
    __syncwarp();
    const int64_t window = sorted.window(clip, start + t, within);
    const int patch = own_patch(), rank = rank_among(shared.scores[warp][t]);
    if (own_turn() == 0) {
      out.scores[window * kPatches + patch] = shared.scores[warp][t][patch];
      out.order[window * kPatches + rank] = patch;
    }
    const T* values = shared.patches[warp][t].at[patch];
    copy_patch(out.rows + sorted.offset(window, rank), values, shape.values);
    if (sorted.paths == 2) copy_patch(out.rows + sorted.offset(window, patch, 1), values, shape.values);
  }
}
