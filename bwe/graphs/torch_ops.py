"""PyTorch implementations of the ONNX operators that speaker extractors use.

Each takes a node's inputs positionally and its attributes as keyword arguments. An input that was
an attribute in older opsets has that attribute's name. Semantics follow the ONNX operator
reference.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Ints = Tensor | Sequence[int]
_TORCH_DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float32,
    11: torch.float64,
}


def _to_ints(values: Ints | None) -> list[int]:
    return [] if values is None else torch.as_tensor(values).reshape(-1).tolist()


def _to_torch_pads(pads: Sequence[int]) -> list[int]:
    """Convert ONNX pads (all starts, then all ends) to PyTorch's pairs, last axis first."""
    axis_count = len(pads) // 2
    return [pads[axis + end] for axis in reversed(range(axis_count)) for end in (0, axis_count)]


def _apply_asymmetric_padding(
    x: Tensor, pads: Sequence[int], value: float = 0
) -> tuple[Tensor, Any]:
    """Pad `x` if `pads` is asymmetric. Return it and the symmetric padding left to the operator."""
    axis_count = len(pads) // 2
    if pads[:axis_count] == pads[axis_count:]:
        return x, tuple(pads[:axis_count]) or 0
    return functional.pad(x, _to_torch_pads(pads), value=value), 0


def run_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    strides, dilations = (
        attributes.get(name, [1] * (x.ndim - 2)) for name in ("strides", "dilations")
    )
    pads = attributes.get("pads", [])
    if (mode := attributes.get("auto_pad", "")).startswith("SAME"):
        axes = zip(x.shape[2:], weight.shape[2:], strides, dilations, strict=True)
        total_pads = [max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in axes]
        smaller_pads, larger_pads = [t // 2 for t in total_pads], [t - t // 2 for t in total_pads]
        pads = smaller_pads + larger_pads if mode == "SAME_UPPER" else larger_pads + smaller_pads
    x, padding = _apply_asymmetric_padding(x, pads)
    if x.ndim == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    operator = functional.conv2d if x.ndim == 4 else functional.conv1d
    return operator(x, weight, bias, strides, padding, dilations, attributes.get("group", 1))


def run_average_pool(x: Tensor, **attributes: Any) -> Tensor:
    x, padding = _apply_asymmetric_padding(x, attributes.get("pads", []))
    operator = functional.avg_pool2d if x.ndim == 4 else functional.avg_pool1d
    flags = (bool(attributes.get(name)) for name in ("ceil_mode", "count_include_pad"))
    return operator(x, attributes["kernel_shape"], attributes.get("strides", 1), padding, *flags)


def run_max_pool(x: Tensor, **attributes: Any) -> Tensor:
    x, padding = _apply_asymmetric_padding(x, attributes.get("pads", []), -math.inf)
    operator = functional.max_pool2d if x.ndim == 4 else functional.max_pool1d
    strides, dilations = attributes.get("strides", 1), attributes.get("dilations", 1)
    ceil_mode = bool(attributes.get("ceil_mode"))
    return operator(x, attributes["kernel_shape"], strides, padding, dilations, ceil_mode=ceil_mode)


def run_batch_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, **attributes: Any
) -> Tensor:
    epsilon = attributes.get("epsilon", 1e-5)
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def run_instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5
) -> Tensor:
    return functional.group_norm(x, x.shape[1], scale, bias, epsilon)


def run_layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, **attributes: Any
) -> Tensor:
    shape = x.shape[attributes.get("axis", -1) :]
    return functional.layer_norm(x, shape, scale, bias, attributes.get("epsilon", 1e-5))


def run_gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **attributes: Any) -> Tensor:
    product = (a.T if attributes.get("transA") else a) @ (b.T if attributes.get("transB") else b)
    product = attributes.get("alpha", 1) * product
    return product if c is None else product + attributes.get("beta", 1) * c


def _build_reduction(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run_reduction(
        x: Tensor, axes: Ints | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if noop_with_empty_axes and not _to_ints(axes):
            return x
        return operator(x, dim=_to_ints(axes) or list(range(x.ndim)), keepdim=bool(keepdims))

    return run_reduction


def _reduce_product(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in dim), reverse=True):
        x = x.prod(axis, keepdim)
    return x


def run_reshape(x: Tensor, shape: Ints, allowzero: int = 0) -> Tensor:
    sizes = _to_ints(shape)
    return x.reshape(sizes if allowzero else [n or x.shape[axis] for axis, n in enumerate(sizes)])


def run_unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    rank = x.ndim + len(_to_ints(axes))
    return reduce(torch.unsqueeze, sorted(axis % rank for axis in _to_ints(axes)), x)


def run_gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


def run_slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    axis_count = len(_to_ints(starts))
    steps = _to_ints(steps) or [1] * axis_count
    slices = map(slice, _to_ints(starts), _to_ints(ends), steps, strict=True)
    for axis, axis_slice in zip(_to_ints(axes) or range(axis_count), slices, strict=True):
        index: Any = axis_slice
        if axis_slice.step < 0:  # PyTorch does not support negative steps.
            index = torch.arange(*axis_slice.indices(x.shape[axis]))
        x = x[(slice(None),) * (axis % x.ndim) + (index,)]
    return x


def run_split(x: Tensor, split: Ints | None = None, axis: int = 0, num_outputs: int = 0) -> Any:
    return x.split(_to_ints(split) or -(-x.shape[axis] // num_outputs), axis)


def run_pad(
    x: Tensor, pads: Ints, value: Any = None, axes: Ints | None = None, mode: str = "constant"
) -> Tensor:
    pad_sizes, padded_axes = _to_ints(pads), _to_ints(axes) or range(x.ndim)
    end_pads = pad_sizes[len(padded_axes) :]
    for axis, pad_before, pad_after in zip(padded_axes, pad_sizes, end_pads, strict=False):
        if pad_before or pad_after:
            rows = x.movedim(axis, -1)
            flat_rows = rows.reshape(1, -1, rows.shape[-1])
            torch_mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
            fill_value = float(value) if value is not None and mode == "constant" else None
            flat_rows = functional.pad(flat_rows, (pad_before, pad_after), torch_mode, fill_value)
            x = flat_rows.reshape(*rows.shape[:-1], -1).movedim(-1, axis)
    return x


def run_expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, _to_ints(shape)))


def run_constant_of_shape(shape: Ints, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(1) if value is None else value).reshape(()).expand(_to_ints(shape))


def run_div(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def run_sqrt(x: Tensor) -> Tensor:
    """Clamp `x`, since the gradient is infinite at 0, which is the variance of a dead channel."""
    return x.clamp(min=1e-12).sqrt()


def run_clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


def run_stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Any = None,
    onesided: int = 1,
) -> Tensor:
    frame_size = int(frame_length) if window is None else len(window)
    frames = signal.flatten(1).unfold(1, frame_size, int(frame_step))
    transform = torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(frames if window is None else frames * window))


def _build_variadic(operator: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: reduce(operator, inputs)


_DIRECT_OPERATORS = (
    "Abs",
    "Add",
    "Ceil",
    "Cos",
    "Erf",
    "Exp",
    "Floor",
    "Greater",
    "Less",
    "Log",
    "MatMul",
    "Mul",
    "Neg",
    "Pow",
    "Reciprocal",
    "Relu",
    "Round",
    "Sigmoid",
    "Sign",
    "Sin",
    "Sub",
    "Tanh",
    "Where",
)
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _DIRECT_OPERATORS},
    "And": torch.logical_and,
    "AveragePool": run_average_pool,
    "BatchNormalization": run_batch_normalization,
    "Cast": lambda x, to, **_: x.to(_TORCH_DTYPES[to]),
    "CastLike": lambda x, like, **_: x.to(like.dtype),
    "Clip": run_clip,
    "Concat": lambda *inputs, axis: torch.cat(inputs, axis),
    "Constant": lambda **value: torch.as_tensor(*value.values()),
    "ConstantOfShape": run_constant_of_shape,
    "Conv": run_conv,
    "CumSum": lambda x, axis: x.cumsum(int(axis)),
    "Div": run_div,
    "Dropout": lambda x, *_, **__: x,
    "Einsum": lambda *inputs, equation: torch.einsum(equation, *inputs),
    "Elu": functional.elu,
    "Equal": torch.eq,
    "Expand": run_expand,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": run_gather,
    "Gelu": functional.gelu,
    "Gemm": run_gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GreaterOrEqual": torch.ge,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": run_instance_normalization,
    "LayerNormalization": run_layer_normalization,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "LessOrEqual": torch.le,
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "Max": _build_variadic(torch.maximum),
    "MaxPool": run_max_pool,
    "Min": _build_variadic(torch.minimum),
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else a % b,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pad": run_pad,
    "PRelu": lambda x, slope: torch.where(x < 0, slope * x, x),
    "Range": lambda start, end, step: torch.arange(start, end, step, dtype=start.dtype),
    "ReduceL2": _build_reduction(torch.linalg.vector_norm),
    "ReduceMax": _build_reduction(torch.amax),
    "ReduceMean": _build_reduction(torch.mean),
    "ReduceMin": _build_reduction(torch.amin),
    "ReduceProd": _build_reduction(_reduce_product),
    "ReduceSum": _build_reduction(torch.sum),
    "ReduceSumSquare": _build_reduction(lambda x, **kwargs: x.square().sum(**kwargs)),
    "Reshape": run_reshape,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Size": lambda x: torch.tensor(x.numel()),
    "Slice": run_slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": run_split,
    "Sqrt": run_sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_to_ints(axes)),
    "STFT": run_stft,
    "Sum": _build_variadic(torch.add),
    "Tile": lambda x, repeats: x.repeat(_to_ints(repeats)),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": run_unsqueeze,
}
