"""Small smooth problems, solved to the end in one go."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from chiasm.nn.hardware import full_precision


def minimise(loss_of: Callable[[], Tensor], parameters: Sequence[Tensor], iterations: int = 100) -> float:
    """Move `parameters` to the least loss by L-BFGS, in full precision. Returns that loss."""
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=iterations, history_size=10, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        return loss.detach()

    with full_precision(parameters[0]), torch.enable_grad():
        optimizer.step(evaluate)
        least = evaluate()
    optimizer.zero_grad()
    return float(least)
