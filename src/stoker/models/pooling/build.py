"""Builds a network with a pooling head, from the config of an encoder or of any decoder."""

from stoker.contract.pooling import PoolingModel
from stoker.layers.embedding import HEAD_MODULE
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import ModelConfig
from stoker.models.encoder import EncoderConfig
from stoker.models.model import Model, Network
from stoker.models.pooling.head import (
    SCORE_MODULE,
    HeadLayer,
    PoolingHead,
    decoder_classifier,
    dense_layers,
)


def build_pooling_model(
    builder: ManifestBuilder, config: ModelConfig, pooling: PoolingModel
) -> tuple[Network, PoolingHead]:
    """The heads that the task does not need may be stored, and are left unread."""
    network: Network
    if isinstance(config, EncoderConfig):
        network = config.build_encoder(builder)
        builder.skip(config.head_tensors)
    else:
        network = config.build(builder)
        builder.skip(rf"({HEAD_MODULE}|{SCORE_MODULE})\..*")

    layers: list[HeadLayer]
    with builder.held_here(builder.sharding.rank == 0):
        if not pooling.is_classifier:
            layers = dense_layers(builder, pooling)
        elif isinstance(config, EncoderConfig):
            layers = config.build_classifier(builder, pooling)
        else:
            assert isinstance(network, Model)
            layers = [decoder_classifier(builder, network, pooling)]
    width = len(pooling.classifier_tokens) or pooling.width
    return network, PoolingHead(builder, config.hidden_size, layers, width)
