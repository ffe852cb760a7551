"""The self-contained HTML report of a run, or of its folds."""

from fastfusion.report.page import write_folds_report, write_report

__all__ = ["write_folds_report", "write_report"]
