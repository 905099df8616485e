import os

from tests.support import train
from xihe.serving.catalog import Catalog
from xihe.serving.options import ServingOptions


def test_among_several_models_the_default_is_the_one_saved_last(tmp_path, documents):
    for name, saved_at in (("A", 1), ("B", 3), ("C", 2)):
        os.utime(train(tmp_path, documents, model_name=name, max_steps=1).config_path, (saved_at, saved_at))
    listing = Catalog(ServingOptions(save_dir=tmp_path)).listing()
    assert [served.name for served in listing.values()] == ["B-Base", "A-Base", "B-Base", "C-Base"]
