"""The table of cases: each module here has one operator's rows in `CASES`."""

from importlib import import_module
from pkgutil import iter_modules

from fastfusion.verify.case import Case


def all_cases() -> list[Case]:
    return [case for module in iter_modules(__path__) for case in import_module(f"{__name__}.{module.name}").CASES]
