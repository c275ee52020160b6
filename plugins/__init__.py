"""The plugin contract. Importing it loads no torch, so a plugin that is only listed costs nothing."""

from zoo.plugins.checkpoint import Base, Cut, load_model, read_config
from zoo.plugins.errors import CheckError, InputError, WindowError, ZooError
from zoo.plugins.hooks import Device, Readout, Training, hookimpl
from zoo.plugins.portable import Images, Lora, Portable
from zoo.plugins.torso import Torso
from zoo.plugins.vision import Eyes, Features, Frame, Tower

__all__ = [
    "Base",
    "CheckError",
    "Cut",
    "Device",
    "Eyes",
    "Features",
    "Frame",
    "Images",
    "InputError",
    "Lora",
    "Portable",
    "Readout",
    "Torso",
    "Tower",
    "Training",
    "WindowError",
    "ZooError",
    "hookimpl",
    "load_model",
    "read_config",
]
