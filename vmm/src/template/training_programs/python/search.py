import functools
import itertools
import math
import random
from collections import deque


class Grid:
    def __init__(self, size):
        self.cells = {cell: random.random() for cell in itertools.product(range(size), repeat=2)}

    def reachable(self, start):
        seen, waiting = {start}, deque([start])
        while waiting:
            x, y = waiting.popleft()
            fresh = {(x + 1, y), (x, y + 1)} & self.cells.keys() - seen
            seen |= fresh
            waiting.extend(fresh)
        return seen


@functools.lru_cache(maxsize=64)
def routes(x, y):
    return routes(x - 1, y) + routes(x, y - 1) if x and y else 1


assert routes(5, 5) == math.comb(10, 5)
print(len(Grid(4).reachable((0, 0))), round(math.sqrt(routes(4, 4)), 2))
