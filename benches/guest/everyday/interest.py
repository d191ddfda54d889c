from decimal import ROUND_HALF_UP, Decimal

balance = Decimal("1000.00")
for _ in range(12):
    balance = (balance * Decimal("1.004")).quantize(Decimal("0.01"), ROUND_HALF_UP)
print(balance)
