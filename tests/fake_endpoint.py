"""A chat endpoint on loopback whose completions a test supplies."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve_fake_endpoint(respond, port=0):
    """`respond` gets a request, and returns text or an HTTP status. Yields the URL and requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_POST(self):
            requests.append(
                request := json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            )
            text = respond(request)
            self.send_response(text if isinstance(text, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            choice = {"index": 0, "message": {"role": "assistant", "content": text}}
            usage = {"completion_tokens": 10}
            self.wfile.write(json.dumps({"choices": [choice], "usage": usage}).encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
