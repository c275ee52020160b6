"""BERT and the encoders that share its embeddings: absolute positions, and full attention."""

from zoo.plugins import Readout, hookimpl


@hookimpl
def zoo_claims() -> list[str]:
    return ["bert", "roberta", "xlm-roberta"]


@hookimpl
def zoo_readout() -> Readout:
    return Readout(order_free=True)
