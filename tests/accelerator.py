"""An accelerator that is simulated on the CPU, with the restrictions of CUDA and of MPS.

Tensors stay where they are. A mark on the storage says which are on the device, and every torch call is held to it.
torch's own lazy device refuses mixed tensors too, but is slow and loses track of views.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from feint.engine.calls import name_of

DEVICE = torch.device("lazy", 0)  # a name that needs no driver
MAY_MIX = {
    "copy_",
    "view_as",
    "expand_as",
    "reshape_as",
    "data",
    "set",
    "_has_compatible_shallow_copy_type",
    "backward",
}
INDEXING = {"getitem", "setitem", "index_put", "index_put_"}


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "on_device", False)


def tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def names_device(value):
    return isinstance(value, torch.device | str) and str(value).startswith(DEVICE.type)


def put_there(result):
    for tensor in tensors(result):
        if tensor.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        tensor.untyped_storage().on_device = True
    return result


def require_supported(name, args):
    if name in ("numpy", "array", "mode") or (name.startswith("index_add") and args[0].dtype == torch.int64):
        raise TypeError(f"{name} is not available on every accelerator")
    if name == "adaptive_avg_pool2d":
        sizes = [args[1]] * 2 if isinstance(args[1], int) else args[1]
        if any(side % size for side, size in zip(args[0].shape[-2:], sizes, strict=True)):
            raise RuntimeError("MPS pools only to sizes that divide the input's")


def require_one_device(name, args, kwargs):
    if name in INDEXING and is_there(args[0]):  # the indices may be on the CPU
        args = args[0], args[2:] if tensors(args[1]) else ()
    if name not in MAY_MIX and not all(is_there(each) or each.dim() == 0 for each in tensors((args, kwargs))):
        raise RuntimeError(
            f"{name} mixes devices: {[(each.shape, is_there(each)) for each in tensors((args, kwargs))]}"
        )


class Accelerator(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = name_of(function), kwargs or {}
        has_input_there = any(map(is_there, tensors((args, kwargs))))
        if name == "device" and has_input_there:
            return DEVICE
        if name in ("to", "cpu"):
            return self.moved(function, args, kwargs)
        if names_device(kwargs.get("device")):
            result = function(*args, **kwargs | {"device": "cpu"})
            return put_there(result.clone() if name == "as_tensor" else result)
        if not has_input_there:
            return function(*args, **kwargs)
        require_supported(name, args)
        require_one_device(name, args, kwargs)
        if name in ("div", "div_", "truediv") and isinstance(args[1], int | float) and not kwargs:
            function, args = (torch.Tensor.mul_ if name == "div_" else torch.mul), (args[0], 1 / args[1])  # as CUDA
        result = function(*args, **kwargs)
        return result if name == "copy_" or kwargs.get("device") is not None else put_there(result)

    def moved(self, function, args, kwargs):
        source, places = args[0], [*args[1:], kwargs.get("device"), *["cpu"] * (name_of(function) == "cpu")]
        place = next((each for each in places if isinstance(each, torch.Tensor | torch.device | str)), source)
        goes_there = is_there(place) if isinstance(place, torch.Tensor) else names_device(place)
        args, kwargs = tree_map(lambda value: "cpu" if names_device(value) else value, (args, kwargs))
        result = function(*args, **kwargs)
        if result is source and goes_there != is_there(source):
            result = source.clone()
        return put_there(result) if goes_there else result
