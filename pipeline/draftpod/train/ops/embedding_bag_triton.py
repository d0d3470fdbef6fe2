"""A weighted sum of a table's rows. torch's `embedding_bag` reads two bytes a thread, which is slow for wide rows."""

import triton
import triton.language as tl
from torch import Tensor

COLUMNS = 1024  # for each program


def embedding_bag(indices: Tensor, table: Tensor, weights: Tensor) -> Tensor:
    bags, bag_size = indices.shape
    width = table.shape[1]
    out = table.new_empty(bags, width)
    grid = bags, triton.cdiv(width, COLUMNS)
    sum_rows[grid](indices.contiguous(), table.contiguous(), weights.contiguous(), out, width, bag_size, COLUMNS)
    return out


@triton.jit  # type: ignore[untyped-decorator]
def sum_rows(
    indices: tl.tensor,
    table: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    bag_size: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    bag = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * columns + tl.arange(0, columns)
    total = tl.zeros((columns,), tl.float32)
    for entry in range(bag_size):
        row = tl.load(indices + bag * bag_size + entry)
        weight = tl.load(weights + bag * bag_size + entry).to(tl.float32)
        total += weight * tl.load(table + row * width + column, column < width).to(tl.float32)
    tl.store(out + bag * width + column, total.to(out.dtype.element_ty), column < width)
