#!/bin/bash
# Uses each of the everyday tools once. Each line of output names a tool that did its work.
set -euo pipefail

printf 'all:\n\t@echo make\n' | make --file -
echo old >word
printf -- '--- word\n+++ word\n@@ -1 +1 @@\n-old\n+patch\n' | patch --quiet
cat word
jq --raw-output .name <<<'{"name": "jq"}'
rg --only-matching 'r.' <<<'a rg'
echo unzip >word
zip --quiet word.zip word
unzip -p word.zip
xz <<<xz | xz --decompress
[[ $(file --brief --mime-type word.zip) == application/zip ]] && echo file
sqlite3 words.db "create table words (word); insert into words values ('sqlite3'); select * from words"
less <<<less
ssh-keygen -q -t ed25519 -N '' -f key
ssh -T -G ssh.test | sed -n 's/^hostname \(.*\)\.test/\1/p'
[[ $(ip -brief address show lo) == *127.0.0.1/8* ]] && echo ip
strace -e trace=write -o trace /bin/echo strace >/dev/null
sed -n 's/^write(1, "\([a-z]*\).*/\1/p' trace
tmux new-session -d 'echo tmux >word; tmux wait-for -S written; cat' ';' wait-for written
cat word
wget --quiet --output-document - https://site.test/wget
