"""A run's self-contained HTML report."""

from fastfusion.report.page import write_report

__all__ = ["write_report"]
