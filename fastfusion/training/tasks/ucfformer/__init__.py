"""UCFFormer in the training loop."""

from fastfusion.training.tasks.ucfformer.task import UCFFormerTask

__all__ = ["UCFFormerTask"]
