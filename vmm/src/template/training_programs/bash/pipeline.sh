#!/bin/bash
# An image may lack any of these tools.
cat /etc/passwd /etc/group | grep -E 'root|user' | sed 's/:/ /g' | sort | awk '{ print $2 }' | tail -n 1
true
