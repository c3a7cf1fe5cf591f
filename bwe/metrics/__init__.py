"""Detection error rates with confidence intervals, and reference-based audio quality metrics."""

from bwe.metrics.detection import DetectionResult, compute_interval, evaluate

__all__ = ["DetectionResult", "compute_interval", "evaluate"]
