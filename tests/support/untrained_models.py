"""Hub models with their real architectures and random weights, for a machine that cannot download."""

import timm
import torch
import transformers
from safetensors.torch import save_file


def _write_model(model_class, config, directory):
    torch.manual_seed(0)
    model_class(config).save_pretrained(directory)
    return str(directory)


def write_detr(directory):
    """The architecture of facebook/detr-resnet-50."""
    class_names = {class_id: str(class_id) for class_id in range(91)} | {1: "person"}
    transformers.DetrImageProcessor().save_pretrained(directory)
    return _write_model(transformers.DetrForObjectDetection, transformers.DetrConfig(id2label=class_names), directory)


def write_sam2(directory):
    """The architecture of facebook/sam2.1-hiera-tiny."""
    return _write_model(transformers.Sam2VideoModel, transformers.Sam2VideoConfig(), directory)


def write_sam(directory):
    """The architecture of facebook/sam-vit-base."""
    return _write_model(transformers.SamModel, transformers.SamConfig(), directory)


def write_resnet(directory):
    """The architecture of microsoft/resnet-50."""
    return _write_model(transformers.ResNetModel, transformers.ResNetConfig(), directory)


def write_timm_resnet(directory):
    """The architecture of timm/resnet18.a1_in1k, with batch norms that are not the identity."""
    torch.manual_seed(0)
    weights = timm.create_model("resnet18").state_dict()
    for tensor in weights.values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    save_file(weights, directory / "model.safetensors")
    return str(directory)
