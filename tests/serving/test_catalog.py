import os

import torch

from tests.support import train
from xihe.serving.catalog import Catalog
from xihe.serving.options import ServingOptions
from xihe.store.adapter import StoredAdapter


def test_among_several_models_the_default_is_the_one_saved_last(tmp_path, documents):
    for name, saved_at in (("A", 1), ("B", 3), ("C", 2)):
        os.utime(train(tmp_path, documents, model_name=name, max_steps=1).config_path, (saved_at, saved_at))
    listing = Catalog(ServingOptions(save_dir=tmp_path)).listing()
    assert [served.name for served in listing.values()] == ["B-Base", "A-Base", "B-Base", "C-Base"]


def test_a_role_and_its_adapter_share_their_weights_in_memory(folder):
    catalog = Catalog(ServingOptions(save_dir=folder))
    adapter = next(served for served in catalog.listing().values() if isinstance(served.saved, StoredAdapter))
    names = [adapter.name, adapter.saved.base.label, adapter.saved.base.as_role("Base").label]
    tuned, its_base, other = (catalog.find(name).load(torch.device("cpu"), "auto") for name in names)
    assert tuned.layers[0].qkv is its_base.layers[0].qkv is not other.layers[0].qkv
