def highest_ratio(
    kind: int,
    got: object,
    expected: object,
    relative: float,
    floor: float,
    neighbours: float,
    most_squares: float,
    /,
) -> float: ...
