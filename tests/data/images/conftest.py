import pytest

from tests.support.images import save_backbone
from tmlc_dist.data.encoders import image
from tmlc_dist.data.images.backbone import ImageBackbone


@pytest.fixture(scope="session")
def backbone_directory(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(autouse=True)
def use_tiny_backbone(backbone_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(image, "DEFAULT_IMAGE_MODEL", backbone_directory)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def encoder(backbone_directory):
    return image.ImageEncoder("image", backbone_directory, 0).pin_model()


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of images in each forward pass so far."""
    sizes, embed_inputs = [], ImageBackbone.embed_inputs
    monkeypatch.setattr(ImageBackbone, "embed_inputs", lambda self, x: sizes.append(len(x)) or embed_inputs(self, x))
    return sizes
