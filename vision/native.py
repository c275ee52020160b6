"""The torso's own tower. It adds no weights, so a model trained on text can use it as it is."""

from zoo.plugins import Eyes, InputError, Tower, hookimpl


@hookimpl
def zoo_eyes(own: Tower | None) -> Eyes:
    if own is None:
        raise InputError("this base has no vision tower of its own; graft one on, such as siglip2-base")
    return Eyes(own)
