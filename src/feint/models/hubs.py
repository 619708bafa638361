"""Pretrained models from timm, torchvision and Hugging Face, each with its own preprocessing and class names.

`size` is given where the caller will resize images itself, so that the library's way need not be followed.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from feint.core.classifier import Classifier
from feint.core.extras import require_extra
from feint.core.geometry import Geometry
from feint.data.classes import imagenet_names
from feint.errors import InputError
from feint.models import processors
from feint.models.weights import WeightsFile, class_count, put_weights, renamed, require_match

Size = tuple[int, int] | None
TIMM_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model")  # as in timm.models.load_state_dict
PIL_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}


def from_timm(name: str, weights: WeightsFile | None, size: Size) -> Classifier:
    import timm

    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}; timm.list_pretrained() lists them.")
    model = timm.create_model(name, pretrained=weights is None)
    config, data = model.pretrained_cfg, timm.data.resolve_model_data_config(model)
    names = config.get("label_names")
    if weights is not None:
        state = weights.state_for(model, TIMM_KEYS)
        if classes := class_count(state, model):
            model, names = timm.create_model(name, num_classes=classes), None
        put_weights(model, state, weights.path)
    if model.num_classes == 0:
        raise InputError(f"timm:{name} gives features, not class scores; choose a model with a classifier.")
    if isinstance(names, Mapping):
        names = _in_order(names, model.num_classes)
    if names is None and model.num_classes == config["num_classes"] and timm.data.infer_imagenet_subset(model):
        names = imagenet_names(timm.data.infer_imagenet_subset(model))
    channels, height, width = data["input_size"]
    scaled, is_squashed = (int(height / data["crop_pct"]), int(width / data["crop_pct"])), data["crop_mode"] == "squash"
    if size is None and not is_squashed and (data["crop_mode"] == "border" or height != width):
        raise processors.unmatched(f"timm:{name}")
    geometry = Geometry(channels, (height, width), scaled if is_squashed else scaled[0], data["interpolation"])
    return Classifier(model, mean=data["mean"], std=data["std"], class_names=names, geometry=geometry)


def from_torchvision(name: str, weights: WeightsFile | None, size: Size) -> Classifier:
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
    names, recipe = published.meta["categories"], published.transforms()
    if weights is None:
        model = models.get_model(architecture, weights=published)
    else:
        options: dict[str, object] = {}  # what torchvision sets when it loads its own weights
        if architecture.startswith("vit_"):
            options = {"image_size": (size or recipe.crop_size)[0]}
        if architecture in ("inception_v3", "googlenet"):
            if not tag:
                raise InputError(
                    f"{weights.path} cannot show whether {architecture} was built with transform_input. If it began "
                    f"from torchvision's weights, it was: give torchvision:{architecture}.{published.name}. "
                    "Otherwise build it as you did for training, and give MODEL as file.py:factory."
                )
            options = {"transform_input": True, "init_weights": False, "aux_logits": False}
        model = models.get_model(architecture, **options)
        state = weights.state_for(model)
        if "transform_input" in options:
            # The auxiliary heads have no say in eval mode, and fine-tuning often leaves them at 1,000 classes.
            state = {key: value for key, value in state.items() if "aux" not in key.lower()}
        if classes := class_count(state, model):
            model, names = models.get_model(architecture, num_classes=classes, **options), None
        put_weights(model, state, weights.path)
    geometry = Geometry(3, (recipe.crop_size[0],) * 2, recipe.resize_size[0], recipe.interpolation.value)
    return Classifier(model, mean=recipe.mean, std=recipe.std, class_names=names, geometry=geometry)


def from_hugging_face(repository: str, weights: WeightsFile | None, size: Size) -> Classifier:
    require_extra("hf", "An hf: model")
    from transformers import AutoImageProcessor, AutoModelForImageClassification, logging

    logging.disable_progress_bar()
    name = f"hf:{repository}"
    model, loading = AutoModelForImageClassification.from_pretrained(
        repository, trust_remote_code=False, output_loading_info=True
    )
    if weights is not None:
        model = _with_weights(model, weights)
    elif missing := [key for key in loading["missing_keys"] if "num_batches_tracked" not in key]:
        raise InputError(f"{name} has no trained classifier: {sorted(missing)[0]} would be random.")
    processor = AutoImageProcessor.from_pretrained(repository, trust_remote_code=False)

    def process(image: np.ndarray) -> np.ndarray:
        inputs = processor(Image.fromarray(image.squeeze()), return_tensors="pt")
        if "pixel_values" not in inputs or inputs["pixel_values"].dim() != 4:
            raise InputError(f"The image processor of {name} does not give the model an image; {processors.FACTORY}.")
        return inputs["pixel_values"][0].numpy()

    channels = getattr(model.config, "num_channels", 3)
    mean, std, order = processors.measure_normalisation(process, channels, name)
    if order != sorted(order):
        model.register_forward_pre_hook(lambda _, inputs: inputs[0][:, order])
    geometry: Geometry | None
    if size is None:
        geometry = processors.measure_geometry(process, mean, std, order, name)
    else:
        geometry = Geometry(channels, size, size, PIL_FILTERS.get(getattr(processor, "resample", 2), "bilinear"))
    names = _in_order(model.config.id2label, model.config.num_labels)
    stored = model.config.get_config_dict(repository)[0].get("label_names")
    if isinstance(stored, Mapping) and list(stored) == names:  # transformers took the keys of timm's dict for names
        names = _in_order(stored, len(names))
    has_names = len(names) > 1 and not names[0].startswith("LABEL_")
    return Classifier(model, mean=mean, std=std, class_names=names if has_names else None, geometry=geometry)


def _with_weights(model: Any, weights: WeightsFile) -> Any:
    """Load them through transformers, whose files name some weights otherwise than its modules do."""
    state = renamed(weights.state_for(model), model)
    if classes := class_count({key: state[key] for key in state.keys() & model.state_dict().keys()}, model):
        model.config.num_labels = classes
    model, loading = type(model).from_pretrained(
        None, config=model.config, state_dict=state, output_loading_info=True, ignore_mismatched_sizes=True
    )
    misshapen = [entry if isinstance(entry, str) else entry[0] for entry in loading["mismatched_keys"]]
    require_match(weights.path, [*loading["missing_keys"], *misshapen], loading["unexpected_keys"])
    return model


def _in_order(names: Mapping[Any, str], count: int) -> list[str]:
    """A list from names by class number, which JSON turns into text, and which may have gaps."""
    numbered = {int(number): name for number, name in names.items()}
    return [numbered.get(number, str(number)) for number in range(count)]


# Given a weights file, these build the architecture with no download.
REBUILDERS = {"timm": from_timm, "torchvision": from_torchvision}
