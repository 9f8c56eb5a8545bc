// The launchers on a real device.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstring>
#include <type_traits>

#include "call.h"
#include "grid.h"
#include "ptx.cuh"

namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// PyTorch shares the thread's current device, so it must get its own back.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&before_));
    if (before_ != device_) check(cudaSetDevice(device_));
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    if (before_ != device_) cudaSetDevice(before_);
  }

 private:
  int device_, before_ = 0;
};

template <auto Kernel, class... Arguments>
void launch(Stream stream, Grid grid, Arguments... arguments) {
  const OnDevice on_device(stream.device);
  // A block gets more than 48 KB only on request, which need not be repeated for each launch.
  static thread_local int prepared_device = -1;
  if (prepared_device != stream.device) {
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
    prepared_device = stream.device;
  }
  Kernel<<<grid.blocks, grid.threads, grid.shared_bytes, static_cast<cudaStream_t>(stream.handle)>>>(arguments...);
  check(cudaGetLastError());
}

std::string release(int version) { return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10); }

}  // namespace

#include "launchers.cuh"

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
