#!/bin/bash
# As root in a guest: joins a network namespace to a bridge, as a container runtime would, and connects each way.
set -euo pipefail

inside() { ip netns exec inner "$@"; }

ip netns add inner
ip -batch - <<'END'
link add switch up type bridge
address add 10.1.0.1/24 dev switch
address add fd00:1::1/64 dev switch nodad
link add outer up master switch type veth peer name eth0 netns inner
END
ip -netns inner -batch - <<'END'
link set eth0 up
address add 10.1.0.2/24 dev eth0
address add fd00:1::2/64 dev eth0 nodad
route add default via 10.1.0.1
route add ::/0 via fd00:1::1
END
mkdir -p /etc/netns/inner
echo 'nameserver 192.0.2.53' >/etc/netns/inner/resolv.conf

# Both listen on the port that the outside server has.
server='
import os, socket, sys
listener = socket.create_server(("::", 80), family=socket.AF_INET6, dualstack_ipv6=True)
while os.fork() == 0:
    client = listener.accept()[0]
    client.recv(1000)
    client.sendall(f"HTTP/1.0 200 OK\r\n\r\n{sys.argv[1]}\n".encode())
    client.close()'
python3 -c "$server" guest
inside python3 -c "$server" inner

curl --silent --show-error --globoff http://10.1.0.1 'http://[fd00:1::1]' http://10.1.0.2 'http://[fd00:1::2]'
inside curl --silent --show-error --globoff http://10.1.0.1 'http://[fd00:1::1]' http://site.test/inner
inside curl --silent --globoff --output /dev/null --write-out '%{http_code}\n' 'http://[2001:db8::1]'
