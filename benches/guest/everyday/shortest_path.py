import heapq
import math

graph = {"a": {"b": 7, "c": 9, "f": 14}, "b": {"c": 10, "d": 15}, "c": {"d": 11, "f": 2}}
graph |= {"d": {"e": 6}, "e": {}, "f": {"e": 9}}
best = dict.fromkeys(graph, math.inf) | {"a": 0}
queue = [(0, "a")]
while queue:
    cost, node = heapq.heappop(queue)
    for neighbour, weight in graph[node].items():
        if cost + weight < best[neighbour]:
            best[neighbour] = cost + weight
            heapq.heappush(queue, (cost + weight, neighbour))
print(best)
