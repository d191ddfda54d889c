#!/bin/bash
echo "the cat and the dog and the bird" | tr ' ' '\n' | sort | uniq -c | sort -rn | head -n 2
