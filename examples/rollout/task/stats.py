"""Each function is wrong."""


def mean(values: list[float]) -> float:
    return sum(values)


def median(values: list[float]) -> float:
    return values[0]


def spread(values: list[float]) -> float:
    return max(values)
