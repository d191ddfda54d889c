"""Sends a new server a request with this `traceparent`, and prints its spans in hexadecimal."""

import http.client
import http.server
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

KEY = "a-secret-that-stays-here"


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        assert (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
        print(self.rfile.read(int(self.headers["Content-Length"])).hex(), end="", flush=True)
        self.send_response(200)
        self.end_headers()


with (
    http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector,
    tempfile.TemporaryDirectory() as folder,
):
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    config = Path(folder, "server.toml")
    config.write_text('listen = "127.0.0.1:0"\ndata = "data"\ntemplates = {}')
    env = os.environ | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "SPACELET_API_KEY": KEY,
        "no_proxy": "*",
    }
    command = [os.environ["SPACELET_BINARY"], "serve", "--config", str(config)]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            address = next(line for line in server.stderr if "listening on" in line).split("//")[1]
            client = http.client.HTTPConnection(address.strip())
            client.request("GET", "/v1/key", headers={"X-API-Key": KEY, "traceparent": sys.argv[1]})
            assert client.getresponse().status == 200
            client.close()
        finally:
            server.terminate()
