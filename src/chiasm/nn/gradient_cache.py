"""The exact gradient of a loss that spans a batch too large to hold (Gao et al., 2021, arXiv:2101.06983)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def backward_in_parts(
    parts: Sequence[Callable[[], Tensor]],
    loss_of: Callable[[list[Tensor]], Tensor],
    backward: Callable[[Tensor], None],
) -> tuple[Tensor, list[Tensor]]:
    """Each part runs twice, and only one holds its activations at a time. Returns the loss and the outputs.

    Adding up each part's own loss would not do: rows in different parts would never meet.
    """
    if len(parts) == 1:
        output = parts[0]()
        backward(loss := loss_of([output]))
        return loss.detach(), [output.detach()]
    seeds = torch.randint(2**62, (len(parts),)).tolist()

    def run(number: int) -> Tensor:
        torch.manual_seed(seeds[number])  # The same dropout both times.
        return parts[number]()

    with torch.no_grad():
        outputs = [run(number).requires_grad_() for number in range(len(parts))]
    backward(loss := loss_of(outputs))
    for number, output in enumerate(outputs):
        if (again := run(number)).requires_grad and output.grad is not None:
            backward((again * output.grad).sum())
    return loss.detach(), [output.detach() for output in outputs]
