"""How a return is written, in the terminal and in reports."""

_LONGEST = 1e15


def format_number(value: float) -> str:
    """As in -69,510, 487.35, 0.50 and 0.00123: whole from 1,000 up, and three digits below 1."""
    size, decimals, digits = abs(value), f"{value:z.2f}", f"{value:.3g}"
    if size < 1:
        return decimals if float(decimals) == float(digits) else digits
    if round(size, 2) < 1000:
        return decimals
    return f"{value:,.0f}" if size < _LONGEST else digits
