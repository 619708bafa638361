"""Pretrained models from timm, torchvision and Hugging Face, each with its own preprocessing and class names."""

from pathlib import Path

from feint.core.classifier import Classifier
from feint.core.geometry import Geometry
from feint.errors import InputError
from feint.io.checkpoints import put_weights, read_weights
from feint.io.classes import imagenet_names
from feint.io.extras import require_extra

PIL_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}


def from_timm(name: str, weights: Path | None) -> Classifier:
    import timm

    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}; timm.list_pretrained() lists them.")
    model = timm.create_model(name, pretrained=weights is None)
    config, data = model.pretrained_cfg, timm.data.resolve_model_data_config(model)
    names = config.get("label_names")
    if weights is not None:
        state = read_weights(weights)
        heads = [value for key, value in state.items() if key.endswith(f"{config['classifier']}.weight")]
        if heads and len(heads[-1]) != model.num_classes:
            model.reset_classifier(len(heads[-1]))
            names = None
        put_weights(model, state, weights)
    if model.num_classes == 0:
        raise InputError(f"timm:{name} gives features, not class scores; choose a model with a classifier.")
    if names is None and model.num_classes == config["num_classes"] and timm.data.infer_imagenet_subset(model):
        names = imagenet_names(timm.data.infer_imagenet_subset(model))
    channels, height, width = data["input_size"]
    scaled = int(height / data["crop_pct"]), int(width / data["crop_pct"])
    resize = scaled if data["crop_mode"] == "squash" or height != width else scaled[0]
    geometry = Geometry(channels, (height, width), resize, data["interpolation"])
    return Classifier(model, mean=data["mean"], std=data["std"], class_names=names, geometry=geometry)


def from_torchvision(name: str, weights: Path | None) -> Classifier:
    """`name` is an architecture, or one with its weights' tag, as in resnet50.IMAGENET1K_V1."""
    from torchvision import models

    architecture, _, tag = name.partition(".")
    if architecture not in models.list_models(models):
        raise InputError(
            f"torchvision has no classifier {architecture!r}; torchvision.models.list_models() lists them."
        )
    choices = models.get_model_weights(architecture).__members__
    if (tag.upper() or "DEFAULT") not in choices:
        raise InputError(f"torchvision:{architecture} has no weights {tag!r}; choose from {', '.join(choices)}.")
    published = choices[tag.upper() or "DEFAULT"]
    names = published.meta["categories"]
    if weights is None:
        model = models.get_model(architecture, weights=published)
    else:
        state = read_weights(weights)
        classes = len([value for value in state.values() if value.dim() > 1][-1])
        options: dict[str, object] = {"num_classes": classes}
        if architecture in ("inception_v3", "googlenet"):  # as torchvision builds them for its own weights
            has_auxiliary = any("aux" in key.lower() for key in state)
            options |= {"transform_input": True, "init_weights": False, "aux_logits": has_auxiliary}
        model = models.get_model(architecture, **options)
        put_weights(model, state, weights)
        names = names if classes == len(names) else None
    recipe = published.transforms()
    geometry = Geometry(3, (recipe.crop_size[0],) * 2, recipe.resize_size[0], recipe.interpolation.value)
    return Classifier(model, mean=recipe.mean, std=recipe.std, class_names=names, geometry=geometry)


def from_hugging_face(repository: str, weights: Path | None) -> Classifier:
    require_extra("hf", "An hf: model")
    from transformers import AutoImageProcessor, AutoModelForImageClassification, logging

    logging.disable_progress_bar()
    model, loading = AutoModelForImageClassification.from_pretrained(
        repository, trust_remote_code=False, output_loading_info=True
    )
    if weights is not None:
        put_weights(model, read_weights(weights), weights)
    elif missing := [key for key in loading["missing_keys"] if "num_batches_tracked" not in key]:
        raise InputError(f"hf:{repository} has no trained classifier: {sorted(missing)[0]} would be random.")
    config = AutoImageProcessor.from_pretrained(repository, trust_remote_code=False).to_dict()

    size = dict(config["size"])
    resize = size.get("shortest_edge") or (size["height"], size["width"])
    crop = (resize, resize) if isinstance(resize, int) else resize
    if config.get("do_center_crop"):
        crop = config["crop_size"]["height"], config["crop_size"]["width"]
    if config.get("crop_pct") and isinstance(resize, int):
        # ConvNeXt's processor, which ResNets share, crops only below 384 pixels and squashes from there on.
        resize = int(resize / config["crop_pct"]) if resize < 384 else crop
    channels = getattr(model.config, "num_channels", 3)
    geometry = Geometry(channels, crop, resize, PIL_FILTERS[int(config.get("resample", 2))])

    # The processor computes (255 * pixel * factor - offset - mean) / std, and may divide by std again.
    gain = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    offset = 1 if config.get("rescale_offset") else 0
    mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize") else ([0.0], [1.0])
    mean, std = ([values] if isinstance(values, float) else values for values in (mean, std))
    mean, std = [(m + offset) / gain for m in mean], [s ** (2 if config.get("include_top") else 1) / gain for s in std]
    if config.get("do_flip_channel_order"):
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))
    names = [name for _, name in sorted(model.config.id2label.items())]
    has_names = len(names) > 1 and not names[0].startswith("LABEL_")
    return Classifier(model, mean=mean, std=std, class_names=names if has_names else None, geometry=geometry)


# Given a weights file, these build the architecture with no download.
REBUILDERS = {"timm": from_timm, "torchvision": from_torchvision}
