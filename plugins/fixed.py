"""A linear layer that must stay as it is."""

from torch import nn


class Fixed(nn.Module):
    """Runs as the layer that it replaces, on the same weights, but is never adapted, fused or quantised."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias, self.forward = linear.weight, linear.bias, linear.forward
