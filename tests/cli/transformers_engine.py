"""An engine's /tokenize, on `AutoTokenizer`. It runs in the second venv, and prints its port."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        is_prompt = "prompt" in request
        reply = {"tokens": tokenizer.encode(request["prompt"])} if is_prompt else {"message": "no chats here"}
        self.send_response(200 if is_prompt else 400)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


server = HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
