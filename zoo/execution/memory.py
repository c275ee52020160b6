"""Giving memory back."""

import gc

import torch


def free_memory() -> None:
    """A model's modules refer to each other, and a GPU's freed blocks stay closed to other processes."""
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
