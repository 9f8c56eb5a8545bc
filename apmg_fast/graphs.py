"""Replay a GPU computation from a CUDA graph, once a replay has matched the eager result."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from apmg_fast.nn.plain import alteration

# In the 2-norm. PyTorch's own gradients differ from run to run; a graph that misses an input or a step is off by 1.
_TOLERANCE = 0.1


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.detach().copy_(source, non_blocking=True)


def _on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies that take none of the GPU's memory."""
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


def _changed_alike(before: Sequence[Tensor], wanted: Sequence[Tensor], got: Sequence[Tensor]) -> bool:
    """In total, and for most tensors alone: a few have gradients that are only noise."""
    moved, missed = (
        torch.stack([(x.float() - y.float()).norm() for x, y in zip(tensors, wanted, strict=True)])
        for tensors in (before, got)
    )
    return bool(missed.norm() <= _TOLERANCE * moved.norm() and (missed <= _TOLERANCE * moved).float().mean() > 0.9)


class Replayed:
    """Calls `function`, which never waits for the GPU, with its arguments moved to `device`.

    On a GPU, after `patience` calls in a row with the same shapes, those shapes are replayed from a graph.
    `module` is what the function runs, and `state` lists all the tensors that it changes.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        module: nn.Module,
        device: torch.device,
        patience: int,
        state: Callable[[], Sequence[Tensor]] = tuple,
    ) -> None:
        self.function, self.module, self.device, self.patience, self.state = function, module, device, patience, state
        self.graph: torch.cuda.CUDAGraph | None = None
        self.may_capture = device.type == "cuda"
        self._shapes: list[torch.Size] = []
        self._streak = 0

    def __call__(self, *arguments: Tensor) -> Tensor:
        shapes = [argument.shape for argument in arguments]
        if self.graph is not None and shapes == self._shapes:
            _copy(self._inputs, arguments)
            self.graph.replay()
            return self._output.clone()
        inputs = [argument.to(self.device, non_blocking=True) for argument in arguments]
        if self.may_capture:
            self._shapes, self._streak = shapes, self._streak + 1 if shapes == self._shapes else 0
            if self._streak >= self.patience:
                self.may_capture = False
                with torch.cuda.device(self.device):
                    return self._try_graph(inputs)
        return self.function(*inputs)

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # The loader's thread goes on pinning memory meanwhile.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._output = self.function(*self._inputs)
        return graph

    def _try_graph(self, inputs: list[Tensor]) -> Tensor:
        """The eager result, with the state as the eager call leaves it."""
        if altered := next(filter(None, map(alteration, self.module.modules())), None):
            self._give_up(f"a module {altered}, which a replay would not run")
            return self.function(*inputs)
        state, random = self.state(), torch.cuda.get_rng_state()
        before = _on_host(state)
        output = self.function(*inputs)
        after, random_after = _on_host(state), torch.cuda.get_rng_state()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        spare = generator.clone_state()
        try:
            self._inputs = [torch.zeros_like(tensor) for tensor in inputs]
            graph = self._capture()
            _copy([*self._inputs, *state], [*inputs, *before])
            torch.cuda.set_rng_state(random)
            graph.replay()
            matches = (self._output - output).norm() <= _TOLERANCE * output.norm()
            if matches and (not state or _changed_alike(before, after, _on_host(state))):
                self.graph = graph
            else:
                self._give_up("its first result did not match")
        except RuntimeError as error:
            generator.graphsafe_set_state(spare)  # a broken capture leaves the generator waiting for its end
            self._give_up(str(error).strip().splitlines()[0])
        _copy(state, after)
        torch.cuda.set_rng_state(random_after)
        return output

    def _give_up(self, reason: str) -> None:
        warnings.warn(f"carrying on without a CUDA graph: {reason}", RuntimeWarning, stacklevel=4)
