"""Tells when a model has fallen into so many graphs that its stock code would be quicker."""

# Each costs a trace. Once the whole has broken, a video decoder's blocks need about forty.
_MOST_GRAPHS = 64


class Pieces:
    def __init__(self, most_breaks: int | None = None) -> None:
        """The limit counts modules whose graphs break. Without one, a model never steps aside."""
        self.has_limit, self._most_breaks = most_breaks is not None, most_breaks or 0
        self.graphs: set[int] = set()  # those that are new in this call, by id
        self.why_aside = ""  # from then on, all of the model runs as stock code
        self._breaks: dict[str, str] = {}  # the first reason, by the module's name

    def note_graph(self, graph: object) -> None:
        if self.has_limit:
            self.graphs.add(id(graph))
            self._judge()

    def note_break(self, module: str, reason: str) -> None:
        if self.has_limit and reason:
            self._breaks.setdefault(module, reason)
            self._judge()

    def step_aside(self, reason: str) -> None:
        if self.has_limit:
            self.why_aside = self.why_aside or reason

    def _judge(self) -> None:
        is_shattered = len(self._breaks) > self._most_breaks or len(self.graphs) > _MOST_GRAPHS
        if self._breaks and is_shattered:
            self.step_aside(f"its graph breaks into pieces ({next(iter(self._breaks.values()))})")
