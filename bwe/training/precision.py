"""Mixed-precision training on hardware with bfloat16. Weights and extraction stay float32."""

from functools import cache
from pathlib import Path

import torch


@cache
def _has_bfloat16(device_type: str) -> bool:
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    cpuinfo_path = Path("/proc/cpuinfo")
    return cpuinfo_path.exists() and "avx512_bf16" in cpuinfo_path.read_text()


def use_mixed_precision(device: torch.device) -> torch.autocast:
    """Return a bfloat16 autocast context, which is disabled if `device` only emulates bfloat16."""
    return torch.autocast(device.type, torch.bfloat16, enabled=_has_bfloat16(device.type))
