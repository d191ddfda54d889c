limit = 2000
is_prime = [True] * limit
for number in range(2, int(limit**0.5) + 1):
    if is_prime[number]:
        is_prime[number * number :: number] = [False] * len(range(number * number, limit, number))
primes = [number for number in range(2, limit) if is_prime[number]]
print(len(primes), primes[-5:])
