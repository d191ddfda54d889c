#!/bin/bash
printf 'tea,3,2.50\njam,1,4.00\nrye,2,3.25\n' |
  awk -F, '{ total += $2 * $3 } END { printf "%d rows, total %.2f\n", NR, total }'
