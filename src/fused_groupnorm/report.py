"""What ``fuse`` did to each norm."""

from dataclasses import dataclass, field
from typing import NamedTuple

_NAMES_SHOWN = 3
_TRACES_SHOWN = 8  # the latest


class Trace(NamedTuple):
    """One run of Dynamo, with the rewrites after it."""

    module: str
    seconds: float
    cause: str


@dataclass(frozen=True, repr=False)
class Report:
    """Three dictionaries from a norm's name to a description, and remarks on the whole model."""

    fused: dict[str, str] = field(default_factory=dict)
    norm_only: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    # Not compared, so that reports of one model are equal whichever options made them.
    notes: list[str] = field(default_factory=list, compare=False)
    traces: list[Trace] = field(default_factory=list, compare=False)
    # Those that have run on our kernel, by name, with what it took on.
    convolutions: dict[str, str] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        sections = {
            "Fused with the activation": self.fused,
            "Faster norm only": self.norm_only,
            "Skipped": self.skipped,
        } | ({"Convolutions on our kernel": self.convolutions} if self.convolutions else {})
        lines = []
        for title, norms in sections.items():
            lines.append(f"{title}: {len(norms)}")
            for description in dict.fromkeys(norms.values()):
                names = [name or "(the model)" for name in norms if norms[name] == description]
                more = ", ..." if len(names) > _NAMES_SHOWN else ""
                lines.append(f"  {len(names):3} {description}")
                lines.append(f"      {', '.join(names[:_NAMES_SHOWN])}{more}")
        if self.traces:
            seconds = sum(trace.seconds for trace in self.traces)
            lines.append(f"Traces: {len(self.traces)}, in {seconds:.1f} s")
            lines += ["  ..."] * (len(self.traces) > _TRACES_SHOWN)
        for module, seconds, cause in self.traces[-_TRACES_SHOWN:]:
            lines.append(f"  {seconds:4.1f} s {module or '(the model)'}: {cause}")
        return "\n".join([*lines, *self.notes])
