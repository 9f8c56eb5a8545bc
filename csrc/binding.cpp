// The Python module apmg_fast._cuda.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "call.h"

using Described = std::tuple<uintptr_t, int, std::vector<int64_t>>;  // address, DType, shape

PYBIND11_MODULE(_cuda, module) {
  module.def("device_refusal", &device_refusal);
  module.def("shape_refusal", &shape_refusal);
  module.def("launch", [](const std::string& kernel, const std::vector<Described>& tensors,
                          const std::vector<double>& numbers, int device, uintptr_t stream) {
    Call call{kernel, {}, numbers, reinterpret_cast<void*>(stream)};
    for (const auto& [address, dtype, shape] : tensors) {
      call.tensors.push_back({reinterpret_cast<void*>(address), static_cast<DType>(dtype), shape});
    }
    launch_on(device, call);
  });
}
