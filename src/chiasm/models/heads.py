"""The small network that turns final states into answers. Every released task head has this form."""

from typing import Literal

from pydantic import BaseModel
from torch import Tensor, nn

from chiasm.models.batch import Encoded
from chiasm.nn.blocks import ACTIVATIONS, Activation, initialise
from chiasm.nn.hardware import full_precision


class HeadShape(BaseModel, frozen=True, extra="forbid"):
    # A field of `Encoded`; or the summaries of two neighbouring samples, side by side.
    reads: Literal["summary", "answers", "words", "visuals", "summary_pairs"] = "summary"
    inputs: int
    outputs: int
    inner_width: int | None = None  # None for one linear layer
    activation: Activation | None = "gelu"
    norm_eps: float | None = None  # None for no norm after the activation


class Head(nn.Linear):
    """`dense`, the activation and `norm`, if the shape has them; then this layer's own weight and bias."""

    def __init__(self, shape: HeadShape) -> None:
        super().__init__(shape.inner_width or shape.inputs, shape.outputs)
        self.shape = shape
        self.dense = nn.Linear(shape.inputs, shape.inner_width) if shape.inner_width else None
        self.norm = nn.LayerNorm(self.in_features, shape.norm_eps) if shape.norm_eps else nn.Identity()
        self.apply(initialise)

    def forward(self, encoded: Encoded) -> Tensor:  # type: ignore[override]
        if self.shape.reads == "summary_pairs":
            return self.of(encoded.summary.reshape(-1, self.shape.inputs))
        return self.of(getattr(encoded, self.shape.reads))

    def of(self, states: Tensor) -> Tensor:
        """[N, inputs] -> [N, outputs] in fp32."""
        with full_precision(states):
            states = states.float()
            if self.dense:
                states, activation = self.dense(states), self.shape.activation
                states = self.norm(ACTIVATIONS[activation](states) if activation else states)
            return super().forward(states)
