import argparse

parser = argparse.ArgumentParser(description="Repeats a word.")
parser.add_argument("word")
parser.add_argument("-n", "--times", type=int, default=1)
parser.add_argument("--upper", action="store_true")
args = parser.parse_args(["hello", "-n", "3", "--upper"])
print(" ".join([args.word.upper() if args.upper else args.word] * args.times))
