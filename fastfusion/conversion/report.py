"""What a conversion did."""

from collections import defaultdict
from dataclasses import dataclass, field

_NAMES_SHOWN = 3


@dataclass(repr=False)
class Report:
    """By each module's name in the model: what became of it, or why it was left. The model itself is named ""."""

    changed: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"Changed {len(self.changed)} and left {len(self.left)} attention modules."]
        for verb, outcomes in (("changed", self.changed), ("left", self.left)):
            alike = defaultdict(list)
            for name, outcome in outcomes.items():
                alike[outcome].append(name or "the model")
            for outcome, names in alike.items():
                more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
                lines.append(f"  {verb} {', '.join(names[:_NAMES_SHOWN])}{more}: {outcome}")
        return "\n".join(lines)
