from itertools import accumulate, combinations, groupby, permutations

print([pair for pair in combinations(range(1, 10), 2) if sum(pair) == 10])
print(len(set(permutations("level"))))
print("".join(f"{key}{len(list(run))}" for key, run in groupby("aaabccdddd")))
print(list(accumulate([3, 1, 4, 1, 5], max)))
