"""Arithmetic that tilings and grids share."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
