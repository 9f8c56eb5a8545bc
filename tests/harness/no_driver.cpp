// Before a backward pass on CUDA tensors, autograd asks the driver which devices have a context. This answers for it.
#include <ATen/detail/CUDAHooksInterface.h>

#include <new>

struct NoDriver : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
  void init() const override {}
};

extern "C" void install() { new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) NoDriver; }
