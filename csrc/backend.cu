// The launchers on a real device, and what they can and cannot run.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <mma.h>

#include <cmath>
#include <stdexcept>
#include <type_traits>

#include "call.h"

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, int threads, void* stream, Arguments... arguments) {
  kernel<<<grid, threads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
  check(cudaGetLastError());
}

#include "launchers.cuh"

std::string release(int version) { return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10); }

}  // namespace

void launch_on(int device, const Call& call) {
  check(cudaSetDevice(device));
  dispatch(call);
}

std::optional<std::string> device_refusal(int device) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return "no NVIDIA driver is installed";
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return "the driver supports CUDA " + release(driver) + ", but the extension was built with CUDA " +
           release(CUDART_VERSION) + "; update the driver or reinstall with an older nvcc";
  }
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, cosine_pool_kernel<float>);
  if (status == cudaSuccess) return std::nullopt;
  cudaGetLastError();
  return std::string(cudaGetErrorString(status)) + " (TORCH_CUDA_ARCH_LIST chooses the GPUs to build for)";
}

std::optional<std::string> shape_refusal(const std::string& op, const std::vector<int64_t>& sizes) {
  using std::to_string;
  if (op == "cap") {
    const int64_t patches = sizes.at(0), values = sizes.at(1), hidden = sizes.at(2), patch_width = sizes.at(3);
    if (patches != kTile) return "a window must hold 16 patches (window=4), not " + to_string(patches);
    if (values % kTile || values > kMaxValues || (patch_width != kPixelSide && patch_width != values)) {
      return "patches must be 4 x 4 pixels, or embedded with 16, 32, 48 or 64 values; these have " + to_string(values);
    }
    if (hidden % kTile) return "score_x must have a multiple of 16 rows, not " + to_string(hidden);
  } else if (op == "grouped_attention") {
    if (sizes.at(1) % kChunk) return "tokens must be a multiple of 64 wide, not " + to_string(sizes[1]);
    if (sizes.at(2) > kMaxGranularities) return "stripes may list up to 8 granularities, not " + to_string(sizes[2]);
  } else if (sizes.at(0) % kVector || sizes[0] > kMaxPoolWidth) {
    return "x must be a multiple of 8 wide, up to " + to_string(kMaxPoolWidth) + "; not " + to_string(sizes[0]);
  }
  return std::nullopt;
}
