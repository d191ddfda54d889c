import operator
from functools import cache, reduce


@cache
def distance(left: str, right: str) -> int:
    if not left or not right:
        return len(left) + len(right)
    if left[0] == right[0]:
        return distance(left[1:], right[1:])
    options = distance(left[1:], right), distance(left, right[1:]), distance(left[1:], right[1:])
    return 1 + min(options)


print(distance("intention", "execution"))
print(reduce(operator.mul, range(1, 16)))
