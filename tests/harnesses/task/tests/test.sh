#!/bin/bash
grep -cx 42 /app/answer.txt >/logs/verifier/reward.txt
