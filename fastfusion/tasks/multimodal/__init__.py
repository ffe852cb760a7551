"""UCFFormer in the training loop."""

from fastfusion.tasks.multimodal.task import UCFFormerTask

__all__ = ["UCFFormerTask"]
