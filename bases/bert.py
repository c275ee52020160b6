"""BERT and the encoders that share its embeddings: absolute positions, and full attention."""

from zoo.plugins import Readout, hookimpl


@hookimpl
def zoo_claims() -> list[str]:
    return ["bert", "roberta", "xlm-roberta"]


@hookimpl
def zoo_readout() -> Readout:
    """A sentence encoder's meaning is the mean of its tokens; no single one sums a span up."""
    return Readout(query="mean", option="mean", order_free=True)
