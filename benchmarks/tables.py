"""Markdown table output."""


def print_header(*columns):
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*values):
    print(f"| {' | '.join(map(format_value, values))} |", flush=True)


def format_value(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
