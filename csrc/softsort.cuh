// The softsort gradient of CAP's sorted scores. A warp takes one window.
#pragma once

#include "hidden.cuh"
#include "windows.cuh"

template <class T>
struct SoftsortShared {
  Tile<T, kWarps * kPatches, kMaxValues> patches, grads;
};

// The warp's tile is (slot, patch), and patch m has rank m.
template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    softsort_gradient_kernel(const T* __restrict__ rows, const T* __restrict__ grad_rows,
                             const int64_t* __restrict__ order, const float* __restrict__ scores,
                             float* __restrict__ grad_scores, float temperature, RowsShape shape) {
  auto& shared = shared_memory<SoftsortShared<T>>();
  const int first = blockIdx.x * kWarps, count = smaller(kWarps, shape.clips * shape.length * shape.windows - first);
  prefetch<kThreads>(shared.patches, SortedPatches(rows, shape, first, count, 1), 0, 0);
  prefetch<kThreads>(shared.grads, SortedPatches(grad_rows, shape, first, count, 1), 0, 0);
  const int64_t window = first + smaller(warp_index(), count - 1);
  const float score = scores[window * kPatches + order[window * kPatches + lane_index() % kPatches]];
  finish_copies();
  if (warp_index() >= count) return;

  Factors<T, kLeft> grads;
  Factors<T, kRight> patches;
  grads.load(shared.grads, warp_index() * kPatches, shape.values);
  patches.load(shared.patches, warp_index() * kPatches, shape.values);
  Sums grad_soft;
  add_products(grad_soft, grads, patches, shape.values);

  const float centred = score - lane_sum<kPatches>(score) / kPatches;
  const float steepness = 1.f / (temperature * sqrtf(lane_sum<kPatches>(centred * centred) / (kPatches - 1)) + 1e-6f);
  float of_patch[Sums::kColumns], row_total[Sums::kRows], column_total[Sums::kColumns] = {};
#pragma unroll
  for (int c = 0; c < Sums::kColumns; ++c) of_patch[c] = __shfl_sync(kAllLanes, score, Sums::column(c));
#pragma unroll
  for (int r = 0; r < Sums::kRows; ++r) {
    const int slot = Sums::row(r);
    const float of_slot = __shfl_sync(kAllLanes, score, slot);
    float soft[Sums::kColumns], slope[Sums::kColumns], mass = 0.f, diagonal = 0.f;
#pragma unroll
    for (int c = 0; c < Sums::kColumns; ++c) {
      const int patch = Sums::column(c);
      slope[c] = patch == slot ? 0.f : patch > slot ? steepness : -steepness;
      // Sorted scores make every exponent at most 0, and 0 on the diagonal: no maximum is needed.
      soft[c] = expf((of_patch[c] - of_slot) * slope[c]);
      mass += soft[c];
      diagonal += patch == slot ? grad_soft(r, c) : 0.f;
    }
    const float share = 1.f / Sums::along_row(mass);
    // A shift of each row cancels below. This one makes flat windows, where the slope is 1e6, exactly 0.
    diagonal = Sums::along_row(diagonal);
    float expected = 0.f, total = 0.f;
#pragma unroll
    for (int c = 0; c < Sums::kColumns; ++c) {
      soft[c] *= share;
      grad_soft(r, c) -= diagonal;
      expected += soft[c] * grad_soft(r, c);
    }
    expected = Sums::along_row(expected);
#pragma unroll
    for (int c = 0; c < Sums::kColumns; ++c) {
      const float grad_gap = soft[c] * (grad_soft(r, c) - expected) * slope[c];
      total += grad_gap;
      column_total[c] += grad_gap;
    }
    row_total[r] = Sums::along_row(total);
  }
#pragma unroll
  for (int c = 0; c < Sums::kColumns; ++c) column_total[c] = Sums::down_column(column_total[c]);
  // A score's gradient is its column less its row, and the lane on the diagonal has both.
  Sums::each([&](int r, int c) {
    if (Sums::row(r) == Sums::column(c)) grad_scores[window * kPatches + Sums::row(r)] = column_total[c] - row_total[r];
  });
}
