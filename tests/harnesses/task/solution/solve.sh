#!/bin/bash
tail -n 1 sorted.txt >"$ANSWER_FILE"
