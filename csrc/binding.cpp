// The Python module apmg_fast._cuda.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "call.h"

namespace py = pybind11;
using namespace py::literals;

namespace {

// What it takes to read a torch.Tensor through Python, looked up once.
struct Torch {
  py::module_ module = py::module_::import("torch");
  py::object tensor = module.attr("Tensor");
  py::object data_ptr = interned("data_ptr"), dtype = interned("dtype"), shape = interned("shape");
  std::vector<std::pair<py::object, DType>> dtypes = {
      {module.attr("float32"), DType::kFloat}, {module.attr("bfloat16"), DType::kBFloat16},
      {module.attr("float16"), DType::kHalf},  {module.attr("int64"), DType::kInt64},
      {module.attr("uint8"), DType::kUInt8},
  };

  static py::object interned(const char* name) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
  }
};
const Torch* torch;  // never freed, since that would come after the interpreter's end

}  // namespace

namespace pybind11::detail {

template <>
struct type_caster<Tensor> {
  PYBIND11_TYPE_CASTER(Tensor, const_name("torch.Tensor"));

  bool load(handle source, bool) {
    if (!isinstance(source, torch->tensor)) return false;
    const tuple shape = source.attr(torch->shape);
    if (shape.size() > value.shape.size()) return false;
    value.shape = {};
    for (size_t i = 0; i < shape.size(); ++i) value.shape[i] = shape[i].cast<int64_t>();
    value.data = reinterpret_cast<void*>(source.attr(torch->data_ptr)().cast<uintptr_t>());
    const object dtype = source.attr(torch->dtype);
    for (const auto& [known, code] : torch->dtypes) {
      if (!dtype.is(known)) continue;
      value.dtype = code;
      return true;
    }
    return false;
  }
};

template <>
struct type_caster<Stream> {
  PYBIND11_TYPE_CASTER(Stream, const_name("tuple[int, int]"));

  bool load(handle source, bool) {
    const auto [device, address] = source.cast<std::pair<int, uintptr_t>>();
    value = {device, reinterpret_cast<void*>(address)};
    return true;
  }
};

}  // namespace pybind11::detail

PYBIND11_MODULE(_cuda, module) {
  torch = new Torch;
  module.attr("PATCHES") = kPatches;
  module.attr("PATCH_RUN") = kPatchRun;
  module.attr("TILE") = kTile;
  module.attr("MAX_VALUES") = kMaxValues;
  module.attr("WIDTH_MULTIPLE") = kWidthMultiple;
  module.attr("MAX_GRANULARITIES") = kMaxGranularities;
  module.attr("VECTOR") = kVector;
  module.attr("MAX_POOL_WIDTH") = kMaxPoolWidth;
  module.def("device_refusal", &device_refusal, "device"_a);

  module.def("summarise", &summarise, "stream"_a, "frames"_a, "weight"_a, "bias"_a, "means"_a, "summary"_a,
             "patch_height"_a, "patch_width"_a, "window_height"_a, "window_width"_a);
  module.def("partition", &partition, "stream"_a, "frames"_a, "weight"_a, "bias"_a, "summary"_a, "rows"_a, "order"_a,
             "scores"_a, "patch_height"_a, "patch_width"_a, "window_height"_a, "window_width"_a);
  module.def("softsort_gradient", &softsort_gradient, "stream"_a, "rows"_a, "grad_rows"_a, "order"_a, "scores"_a,
             "grad_scores"_a, "temperature"_a);
  module.def("score_gradient", &score_gradient, "stream"_a, "rows"_a, "grad_scores"_a, "weight"_a, "bias"_a,
             "summary"_a, "grad_weight"_a, "grad_bias"_a, "grad_summary"_a);

  module.def("score_tokens", &score_tokens, "stream"_a, "tokens"_a, "queries"_a, "normalised"_a, "scales"_a, "scores"_a,
             "eps"_a);
  module.def("stripe_softmax", &stripe_softmax, "stream"_a, "scores"_a, "weights"_a, "length"_a, "stripes"_a);
  module.def("token_sums", &token_sums, "stream"_a, "normalised"_a, "weights"_a, "sums"_a);
  module.def("token_dots", &token_dots, "stream"_a, "normalised"_a, "vectors"_a, "dots"_a);
  module.def("stripe_softmax_gradient", &stripe_softmax_gradient, "stream"_a, "scores"_a, "grad_weights"_a,
             "grad_scores"_a, "terms"_a, "length"_a, "stripes"_a);
  module.def("token_gradient", &token_gradient, "stream"_a, "normalised"_a, "scales"_a, "terms"_a, "weights"_a,
             "grad_scores"_a, "grad_out"_a, "queries"_a, "grad_tokens"_a, "grad_queries"_a);

  module.def("cosine_pool", &cosine_pool, "stream"_a, "x"_a, "out"_a, "logits"_a, "min_norm"_a);
  module.def("cosine_pool_gradient", &cosine_pool_gradient, "stream"_a, "x"_a, "logits"_a, "grad_out"_a, "grad_x"_a,
             "min_norm"_a);
}
