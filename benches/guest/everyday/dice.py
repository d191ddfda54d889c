import random

random.seed(7)
rolls = [random.randint(1, 6) + random.randint(1, 6) for _ in range(200)]
print(max(set(rolls), key=rolls.count), sum(rolls) / len(rolls))
cards = list(range(10))
random.shuffle(cards)
print(cards)
