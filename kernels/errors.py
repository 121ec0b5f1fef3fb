"""The error of the lowest layer. `runtime/errors.py` has the others."""


class UnsupportedModel(RuntimeError):
    """The model cannot be converted. It is left as it was.

    A converted model raises it too, at a line that it cannot run exactly.
    """

    def __init__(self, cause: str, way_out: str = "", file: str | None = None, line: int | None = None) -> None:
        super().__init__(cause, way_out, file, line)
        self.cause, self.way_out, self.file, self.line = cause, way_out, file, line

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}: " if self.file else ""
        return f"{place}{self.cause} {self.way_out}".rstrip()
