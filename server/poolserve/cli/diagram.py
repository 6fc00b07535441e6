"""An ASCII diagram of the windows along one axis."""

from poolserve_client.core.geometry import Axis

LEGEND = "# element   o padding   ~ overhang   : omitted elements"

# A diagram with more rows or columns than the maximum shows only the edge count at each end.
_MAX_ROWS, _EDGE_ROW_COUNT = 6, 2
_MAX_COLUMNS, _EDGE_COLUMN_COUNT = 32, 12


def draw_axis(axis: Axis) -> list[str]:
    """Return a line for the padded input of `axis`, then a line for each window."""
    if axis.output_size == 0:
        return []
    start = min(0, axis.get_taps(0).start)
    stop = max(axis.input_size + axis.pad_end, axis.get_taps(axis.output_size - 1)[-1] + 1)
    columns = _elide_middle(range(start, stop), _MAX_COLUMNS, _EDGE_COLUMN_COUNT)

    def format_row(label: str, taps: range) -> str:
        symbols = (
            ":" if index is None else _get_symbol(axis, index) if index in taps else " "
            for index in columns
        )
        return f"{label:>{max(5, len(str(axis.output_size)))}}  {' '.join(symbols)}".rstrip()

    window_rows = [
        format_row("...", range(0))
        if index is None
        else format_row(str(index), axis.get_taps(index))
        for index in _elide_middle(range(axis.output_size), _MAX_ROWS, _EDGE_ROW_COUNT)
    ]
    return [format_row("input", range(start, stop)), *window_rows]


def _elide_middle(indices: range, max_count: int, edge_count: int) -> list[int | None]:
    """Return `indices`, with the middle replaced by None if there are more than `max_count`."""
    if indices[max_count:]:  # len() overflows for a range above sys.maxsize.
        return [*indices[:edge_count], None, *indices[-edge_count:]]
    return [*indices]


def _get_symbol(axis: Axis, index: int) -> str:
    if 0 <= index < axis.input_size:
        return "#"
    return "o" if index < axis.input_size + axis.pad_end else "~"
