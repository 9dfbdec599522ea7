"""Makes sure that every layer that mixes tokens got the tree. One that did not would let answers see each other."""

from collections import Counter

from transformers import PreTrainedModel

from ..models.families import LAYER_TYPES, decoder, family_of, layer_types, text_config
from .index import TreeIndex
from .mixers import convolutions

REMEDY = "Set `prefix_tree=False` in DPOConfig."


def require_every_layer(index: TreeIndex, model: PreTrainedModel) -> None:
    """After a forward pass."""
    expected = Counter(kind for layer in layer_types(text_config(model)) for kind in LAYER_TYPES[layer])
    expected["convolution"] = len(convolutions(decoder(model))) if family_of(model).mixers else 0
    served = index.calls
    for kind in expected - served:
        raise RuntimeError(
            f"Only {served[kind]} of {expected[kind]} layers with {kind} used the prefix tree, so answers could see "
            f"each other. Something has replaced a part of the model. {REMEDY}"
        )
