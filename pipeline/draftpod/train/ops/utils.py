"""Small tools for work on a GPU."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# Each of these pays only at some lengths, so allowing it would compile again at the others.
COMPILER_OPTIONS = {"shape_padding": False, "triton.mix_order_reduction": False}


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copies an array to the device, without waiting for the work that is queued on the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def padded(tensor: Tensor, length: int) -> Tensor:
    """Appends zeros along the first dimension, up to this length."""
    return functional.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, length - len(tensor)))


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """Recognizes an out-of-memory error: torch's by its class, and that of any other library by its message."""
    message = str(error).lower()
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in message or "status_alloc_failed" in message


def compile_for_any_length(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compiles once for all layers and all numbers of tokens, so that no matmul ever runs on padding.

    Each positional tensor argument has tokens along its first dimension. Weights come in modules or by keyword.
    """
    compiled = torch.compile(function, fullgraph=True, options=dict(COMPILER_OPTIONS))

    def call(*arguments: Arguments.args, **weights: Arguments.kwargs) -> Result:
        for argument in arguments:
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments, **weights)

    return call
