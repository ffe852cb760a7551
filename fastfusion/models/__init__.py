"""Whole networks, each written once for both backends."""

from fastfusion.models.absent_bodies import round_up_bodies
from fastfusion.models.ctrgcn import CTRGCN
from fastfusion.models.maformer import MAFormer
from fastfusion.models.registry import register_skeleton_model
from fastfusion.models.stgcn import STGCN
from fastfusion.models.ucfformer import UCFFormer

__all__ = ["CTRGCN", "STGCN", "MAFormer", "UCFFormer", "register_skeleton_model", "round_up_bodies"]
