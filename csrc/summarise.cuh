// What CAP compares patches to: a warp averages one window over its clip, and sums the hidden layer of that mean.
#pragma once

#include "hidden.cuh"
#include "windows.cuh"

constexpr int kSummaryUnits = 64;  // in a stage

template <class T>
struct SummariseShared {
  UnitsTile<T, kSummaryUnits> stages[3];
  Tile<T, kPatches, kMaxValues> means[kWarps];
};

// X is the frames' type and T that of the products.
template <class T, class X>
__global__ void __launch_bounds__(kThreads, 2)
    summarise_kernel(const X* __restrict__ frames, Scoring<T> scoring, T* __restrict__ means,
                     float* __restrict__ summary, FramesShape shape) {
  auto& shared = shared_memory<SummariseShared<T>>();
  Pipeline pipeline(shared.stages, ceil_div(scoring.hidden(), kSummaryUnits),
                    [&](auto& stage, int step) { stage.prefetch_from(scoring, step * kSummaryUnits); });
  // Spare warps repeat the last window and write nothing, since the block's barriers need them.
  const int wanted = blockIdx.x * kWarps + warp_index();
  const int64_t job = smaller(wanted, shape.clips * shape.windows - 1);
  const bool live = job == wanted;

  constexpr int kInFlight = 8 / sizeof(X);  // frames, in 64 registers
  const X* corner =
      frames + shape.offset(static_cast<int>(job) / shape.windows, 0, static_cast<int>(job) % shape.windows);
  float total[kOwnRuns][kPatchRun] = {};
  for (int start = 0; start < shape.length; start += kInFlight) {
    Pixels<X> pixels[kInFlight];
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
      pixels[t].load(corner + smaller(start + t, shape.length - 1) * shape.frame_size(), shape);
    }
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
      if (start + t >= shape.length) break;
#pragma unroll
      for (int i = 0; i < kOwnRuns * kPatchRun; ++i) {
        total[i / kPatchRun][i % kPatchRun] += pixels[t](i / kPatchRun, i % kPatchRun);
      }
    }
  }
  auto& mean = shared.means[warp_index()];
  store_patch(mean.at[own_patch()], shape.values, [&](int run, int i) { return total[run][i] / shape.length; });
  __syncwarp();
  if (live) copy_patch(means + (job * kPatches + own_patch()) * shape.values, mean.at[own_patch()], shape.values);

  Factors<T, kRight> patches;
  patches.load(mean, 0, shape.values);
  for (int first = 0; first < scoring.hidden(); first += kSummaryUnits) {
    const auto& stage = pipeline.next();
    for (int unit = 0; live && unit < smaller(kSummaryUnits, scoring.hidden() - first); unit += kTile) {
      const Sums active = Units<T>(stage, unit, shape.values)(patches);
#pragma unroll
      for (int r = 0; r < Sums::kRows; ++r) {
        const float sum = Sums::along_row(active(r, 0) + active(r, 1) + active(r, 2) + active(r, 3));
        if (Sums::column(0) == 0) summary[job * scoring.hidden() + first + unit + Sums::row(r)] = sum;
      }
    }
  }
}
