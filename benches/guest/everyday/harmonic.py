from fractions import Fraction

print(sum(Fraction(1, n) for n in range(1, 21)))
print(Fraction("3.14159265").limit_denominator(1000))
