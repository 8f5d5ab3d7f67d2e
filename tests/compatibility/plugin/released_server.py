"""The server that the plug-in `OverHttp` talks to: python -m released_server MODEL_FOLDER PORT [FAULT]"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

from testkit.faulty_engine import Model

folder, port, *fault = sys.argv[1:]
model = Model(folder, *fault)


class DecodeHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"version": "1.0", "model": folder})

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply(*((200, model.generate(**asked)) if self.path == "/decode" else (404, {})))

    def reply(self, status, value):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("127.0.0.1", int(port)), DecodeHandler).serve_forever()
