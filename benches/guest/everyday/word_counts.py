import string
from collections import Counter, defaultdict

text = "It was the best of times, it was the worst of times; it was the age of wisdom."
words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
print(Counter(words).most_common(3))
by_length = defaultdict(set)
for word in words:
    by_length[len(word)].add(word)
for length in sorted(by_length):
    print(length, sorted(by_length[length]))
