import collections
import re

sentence = "Call 555-0100 or 555-0199, then call again before 17:30."
print(re.findall(r"\b(\d{3})-(\d+)\b", sentence), re.split(r"[,.]\s*", sentence))
letters = collections.Counter(letter for letter in sentence.casefold() if letter.isalpha())
for letter, count in letters.most_common(2):
    print(f"{letter!r:>5} {count:03d} {count / letters.total():.1%}")
print(" ".join(word.capitalize() for word in reversed(sentence.strip(".").split())))
