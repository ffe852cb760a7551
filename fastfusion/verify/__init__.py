"""The cases and the tolerance rule that `fastfusion verify` and the tests share."""

from fastfusion.verify.accuracy import Verdict, check, checks, runnable
from fastfusion.verify.case import Case
from fastfusion.verify.cases import all_cases
from fastfusion.verify.rule import Error

__all__ = ["Case", "Error", "Verdict", "all_cases", "check", "checks", "runnable"]
