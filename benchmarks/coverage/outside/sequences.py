"""Recommenders, time series, tables and graphs."""

import collections
import types
from typing import Any

import torch
from torch import Tensor

from benchmarks.coverage.outside.calls import VOCAB, WIDTH, Batch, Built, forward, listed


def _recbole(model: Any) -> Built:
    config: dict[str, Any] = collections.defaultdict(str, n_layers=2, n_heads=4, hidden_size=WIDTH, inner_size=96)
    config |= {"hidden_dropout_prob": 0.5, "attn_dropout_prob": 0.5, "hidden_act": "gelu", "layer_norm_eps": 1e-12}
    config |= {"initializer_range": 0.02, "loss_type": "CE", "mask_ratio": 0.2, "MAX_ITEM_LIST_LENGTH": 128}
    config |= {"ITEM_ID_FIELD": "item", "LIST_SUFFIX": "s", "ITEM_LIST_LENGTH_FIELD": "length", "device": "cpu"}
    built = model(config, types.SimpleNamespace(num=lambda field: VOCAB))
    return built, lambda m, **given: m.full_sort_predict(given), lambda b: {"items": b.ids(), "length": b.lengths}


@listed("recbole: SASRec", "recommender")
def _sasrec() -> Built:
    from recbole.model.sequential_recommender.sasrec import SASRec

    return _recbole(SASRec)


@listed("recbole: BERT4Rec", "recommender")
def _bert4rec() -> Built:
    from recbole.model.sequential_recommender.bert4rec import BERT4Rec

    return _recbole(BERT4Rec)


@listed("torch-rechub: SASRec", "recommender")
def _rechub_sasrec() -> Built:
    from torch_rechub.basic.features import SequenceFeature
    from torch_rechub.models.matching import SASRec

    shared = {"seq": None, "pos": "seq", "neg": "seq"}
    features = [SequenceFeature(name, VOCAB, WIDTH, "concat", shared_with=other) for name, other in shared.items()]
    return SASRec(features, max_len=128), forward, lambda b: {"x": {name: b.ids() for name in shared}}


@listed("torch-rechub: BST", "recommender")
def _bst() -> Built:
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models.ranking import BST

    def inputs(b: Batch) -> dict[str, Any]:
        return {"x": {"history": b.ids(), "user": b.ids()[:, 0], "item": b.ids()[:, 0]}}

    user, item = (SparseFeature(name, VOCAB, WIDTH) for name in ("user", "item"))
    history = SequenceFeature("history", VOCAB, WIDTH, "concat", shared_with="item")
    return BST([user], [history], [item], {"dims": [32]}, nhead=4, num_layers=2, max_seq_len=128), forward, inputs


_CHRONOS = {"context_length": 512, "input_patch_size": 4, "input_patch_stride": 4, "use_reg_token": True}
_T5 = {"d_model": WIDTH, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}


def _series(batch: Batch) -> dict[str, Tensor]:
    batch = batch.stretched(4)
    return {"context": batch.floats().masked_fill(batch.pads, torch.nan)}


@listed("chronos: Chronos-Bolt", "time series", "left")
def _bolt() -> Built:
    from chronos.chronos_bolt import ChronosBoltModelForForecasting
    from transformers import T5Config

    settings = _CHRONOS | {"prediction_length": 8, "quantiles": [0.1, 0.5, 0.9]}
    config = T5Config(**_T5, decoder_start_token_id=0, chronos_config=settings)
    return ChronosBoltModelForForecasting(config), forward, _series


@listed("chronos: Chronos-2", "time series", "left")
def _chronos2() -> Built:
    from chronos.chronos2 import Chronos2CoreConfig, Chronos2Model

    settings = _CHRONOS | {"output_patch_size": 4, "quantiles": [0.1, 0.5, 0.9]}
    return Chronos2Model(Chronos2CoreConfig(**_T5, chronos_config=settings)), forward, _series


@listed("tab-transformer-pytorch: FTTransformer", "table")
def _table() -> Built:
    from tab_transformer_pytorch import FTTransformer

    def inputs(b: Batch) -> dict[str, Tensor]:
        return {"x_categ": torch.randint(5, (b.rows, 4)), "x_numer": torch.randn(b.rows, 6)}

    return FTTransformer(categories=(5,) * 4, num_continuous=6, dim=32, depth=2, heads=4), forward, inputs


def _nodes(batch: Batch) -> tuple[Tensor, Tensor]:
    graph = batch.keep.nonzero()[:, 0]
    return torch.randn(len(graph), WIDTH), graph


@listed("torch_geometric: GPSConv", "graph")
def _gps() -> Built:
    from torch_geometric.nn import GCNConv, GPSConv

    def inputs(b: Batch) -> dict[str, Tensor]:
        x, graph = _nodes(b)
        first = (graph[1:] == graph[:-1]).nonzero()[:, 0]
        return {"x": x, "edge_index": torch.stack([first, first + 1]), "batch": graph}

    return GPSConv(WIDTH, GCNConv(WIDTH, WIDTH), heads=4), forward, inputs


@listed("torch_geometric: SetTransformerAggregation", "graph")
def _set_transformer() -> Built:
    from torch_geometric.nn.aggr import SetTransformerAggregation

    model = SetTransformerAggregation(WIDTH, num_encoder_blocks=2, heads=4)
    return model, forward, lambda b: dict(zip(("x", "index"), _nodes(b), strict=True))
