#!/bin/bash
for ((number = 1; number <= 15; number++)); do
  word=""
  ((number % 3 == 0)) && word+=Fizz
  ((number % 5 == 0)) && word+=Buzz
  echo "${word:-$number}"
done
