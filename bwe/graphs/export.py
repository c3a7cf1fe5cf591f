"""Export of a PyTorch module as an ONNX graph."""

import logging
import warnings
from typing import Any

import onnx
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules.common import fuse_batchnorm_into_conv_rule


def export_module(
    module: torch.nn.Module, example_inputs: tuple[Any, ...], **options: Any
) -> onnx.ModelProto:
    """Return a graph without source paths or stack traces. `options` go to `torch.onnx.export`.

    The exporter's own optimiser is disabled, since it deletes additions of 1e-8 or less, which
    guard divisions by zero.
    """
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns that torchvision is missing.
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module, example_inputs, optimize=False, verbose=False, **options
        )
    assert program
    model = program.model
    optimizer.inline(model)
    # Larger computed constants, such as DFT bases, are left for ONNX Runtime to fold on loading.
    optimizer.fold_constants(model, onnx_shape_inference=True, output_size_limit=1024)
    rewriter.rewrite(model, [fuse_batchnorm_into_conv_rule])
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)
    return program.model_proto
