import statistics

scores = [72, 88, 95, 61, 79, 88, 54, 90]
print(statistics.mean(scores), statistics.median(scores), statistics.mode(scores))
print(round(statistics.stdev(scores), 3))
