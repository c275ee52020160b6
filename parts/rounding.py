"""How linear layers are prepared for 8-bit integers, in every runtime.

A few channels of a transformer's activations are hundreds of times the rest, and would use up all the levels.
So each input is centred, scaled by channel and mixed by a Hadamard matrix; the weights undo all three.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float32]
FEWEST_OUTPUTS = 32
"""A narrower layer costs next to nothing, and is often a gate, where errors add up."""
ZERO, INPUT_LEVELS = 128, 127


class Scheme(NamedTuple):
    """The levels that a weight has on each side of zero, and how many channels are mixed at once."""

    weight_levels: int
    mixed_channels: int


NARROW = Scheme(63, 64)
"""Without VNNI, pairs of products are summed in 16 bits, which 8-bit weights would overflow."""
WIDE = Scheme(127, 16)
"""With a bit more for weights, less mixing gives a smaller error."""


class Rounded(NamedTuple):
    """A layer that reads prepared inputs."""

    codes: NDArray[np.int8]
    """[outputs, inputs]"""
    steps: Matrix
    """[outputs]: what a code of 1 stands for."""
    bias: Matrix
    """[outputs]: what to add to the layer's own bias."""


class Channels:
    """The centre and the spread of each channel of a sample [rows, width] of one tensor."""

    def __init__(self, rows: Matrix) -> None:
        sizes = np.linalg.norm(rows, axis=1, keepdims=True)
        share = 1 / np.maximum(sizes, np.median(sizes) + 1e-12)  # or one huge token would decide for all
        self.centre: Matrix = (rows * share**2).sum(0) / (share**2).sum()
        self.spread: Matrix = np.sqrt((((rows - self.centre) * share) ** 2).mean(0))


class Preparation:
    """What is done to a tensor, once for all the matrices [outputs, inputs] that read it."""

    def __init__(self, channels: Channels, matrices: Sequence[Matrix], scheme: Scheme) -> None:
        """Channels are scaled so that inputs and weights are equally uneven."""
        weights = np.sqrt(np.mean([np.square(matrix).mean(0) for matrix in matrices], axis=0))
        self.centre, self.levels = channels.centre, scheme.weight_levels
        self.gain: Matrix = np.sqrt(_floored(weights) / _floored(channels.spread))
        size = math.gcd(len(weights), scheme.mixed_channels)
        self.mixer: Matrix = np.full((1, 1), size**-0.5, np.float32)
        while len(self.mixer) < size:
            self.mixer = np.block([[self.mixer, self.mixer], [self.mixer, -self.mixer]])

    def rounded(self, matrix: Matrix) -> Rounded:
        mixed = ((matrix / self.gain).reshape(-1, len(self.mixer)) @ self.mixer).reshape(matrix.shape)
        steps = np.abs(mixed).max(1).clip(1e-20) / self.levels
        return Rounded(np.rint(mixed / steps[:, None]).astype(np.int8), steps, matrix @ self.centre)


def _floored(sizes: Matrix) -> Matrix:
    """A channel that was quiet in the sample may not be so on other text."""
    return sizes + 0.1 * sizes.mean() + 1e-12
