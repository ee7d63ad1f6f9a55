"""What ``fuse`` did to each norm."""

from dataclasses import dataclass, field

_NAMES_SHOWN = 3


@dataclass(frozen=True, repr=False)
class Report:
    """Three dictionaries from a norm's name to a description, and remarks on the whole model."""

    fused: dict[str, str] = field(default_factory=dict)
    norm_only: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    # Not compared, so that reports of one model are equal whichever options made them.
    notes: list[str] = field(default_factory=list, compare=False)

    def __repr__(self) -> str:
        sections = {
            "Fused with the activation": self.fused,
            "Faster norm only": self.norm_only,
            "Skipped": self.skipped,
        }
        lines = []
        for title, norms in sections.items():
            lines.append(f"{title}: {len(norms)}")
            for description in dict.fromkeys(norms.values()):
                names = [name or "(the model)" for name in norms if norms[name] == description]
                more = ", ..." if len(names) > _NAMES_SHOWN else ""
                lines.append(f"  {len(names):3} {description}")
                lines.append(f"      {', '.join(names[:_NAMES_SHOWN])}{more}")
        return "\n".join([*lines, *self.notes])
