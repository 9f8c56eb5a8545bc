"""CPU tensors that claim to be on cuda:0, so that code takes its CUDA branches and CUDA's autocast with no GPU.

Mixing devices raises, and launches and waits are counted. `install` cannot be undone, so it needs a process of its own.
"""

import contextlib
import ctypes
import subprocess
import tempfile
import types
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
GPU = torch.device("cuda", 0)
CROSSING = (aten.copy_, aten._to_copy, aten.index, aten.index_put_)
NO_LAUNCH = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view)

launches = []  # the names of the operations that would start a kernel
waits = []  # and of those that would wait for the GPU
storage = {"device": "cpu"}  # "meta" computes nothing, to count at full size


class OnGPU(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=GPU, **layout)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, arguments=(), options=None):
        return _run(op, arguments, options or {})

    def __repr__(self):
        return f"OnGPU({self.inner})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def data_ptr(self):
        return self.storage_offset() * self.element_size()

    def tolist(self):
        waits.append("tolist")
        return self.inner.tolist()


def _on_cpu(op, arguments, options):
    """Stand-ins for the few forms that only CUDA has."""
    if op in (aten._softmax.default, aten._log_softmax.default) and arguments[2]:
        return op(arguments[0].float(), arguments[1], False)
    if op in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
        return op(*arguments[:3], arguments[0].dtype).to(arguments[3])
    if op is aten.mm.dtype:
        return arguments[0].to(arguments[2]) @ arguments[1].to(arguments[2])
    if op is aten.native_layer_norm.default and arguments[2] is not None:
        assert arguments[0].dtype == arguments[2].dtype, "CUDA's layer norm takes one dtype"
    return op(*arguments, **options)


def _run(op, arguments, options):
    tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
    ours = [tensor for tensor in tensors if isinstance(tensor, OnGPU)]
    to_gpu = torch.device(options["device"]).type == "cuda" if options.get("device") else bool(ours)
    options = {name: value for name, value in options.items() if name != "pin_memory"}
    if not ours and not to_gpu:
        return op(*arguments, **options)
    if ours and op.overloadpacket not in CROSSING and any(t.ndim and not isinstance(t, OnGPU) for t in tensors):
        raise RuntimeError(f"{op} got tensors on two devices")
    if to_gpu and options.get("device"):
        options["device"] = torch.device(storage["device"])
    blocking = not to_gpu and not options.get("non_blocking")
    if blocking or op.overloadpacket in (aten._local_scalar_dense, aten.nonzero):
        waits.append(str(op))
    elif not op.is_view and op.overloadpacket not in NO_LAUNCH and torch.Tag.inplace_view not in op.tags:
        launches.append(str(op))
    result = _on_cpu(op, *tree_map_only(OnGPU, lambda tensor: tensor.inner, (arguments, options)))
    if not to_gpu:
        return result
    if op.overloadpacket is aten.copy_:
        return arguments[0]
    if torch.Tag.inplace_view in op.tags:
        return return_and_correct_aliasing(op, arguments, options, arguments[0])
    written = {id(tensor.inner): tensor for tensor in ours} if op._schema.is_mutable else {}
    return tree_map_only(torch.Tensor, lambda t: written[id(t)] if id(t) in written else OnGPU(t), result)


class Pretending(TorchDispatchMode):
    """Also catches the operations that make a tensor on the GPU from none."""

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        return _run(op, arguments, options or {})


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    if query.is_cuda and torch.is_autocast_enabled("cuda"):
        query, key, value = (x.to(torch.get_autocast_dtype("cuda")) for x in (query, key, value))
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale)[0]


def _answer_for_the_driver():
    home = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("no_driver.cpp"), f"{folder}/no_driver.so"
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run(["g++", source, *flags, "-o", library], check=True)
        ctypes.CDLL(library).install()


def install():
    from apmg_fast.nn import plain
    from apmg_fast.ops import choice

    torch._C._ensureCUDADeviceGuardSet()
    _answer_for_the_driver()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.backends.cudnn.enabled = False
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.nn.functional.scaled_dot_product_attention = _attention
    event = types.SimpleNamespace(synchronize=lambda: None)
    stand_ins = {
        "_lazy_init": None,
        "device_count": 1,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_device_capability": (9, 0),
        "current_stream": types.SimpleNamespace(record_event=lambda: event),
        "device_of": contextlib.nullcontext(),
    }
    for name, result in stand_ins.items():
        setattr(torch.cuda, name, lambda *arguments, result=result, **options: result)
    choice.CANDIDATES = {}
    plain._PLAIN_TENSORS += (OnGPU,)
