import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class FakeModel(BaseHTTPRequestHandler):
    """Answers with the next of the server's `script`, and after that with two questions that are new each time."""

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.seen.append((body, self.headers["Authorization"]))
            pairs = [{"question": f"Question {len(server.seen)}{side}?", "answer": "答案"} for side in "ab"]
            step = server.script.pop(0) if server.script else {}
            server.busy += 1
            server.busiest = max(server.busiest, server.busy)
        time.sleep(server.delay)
        step.get("then", lambda: None)()
        message = {"role": "assistant", "content": step.get("content", json.dumps({"pairs": pairs}))}
        completion = {"choices": [{"index": 0, "message": message, "finish_reason": step.get("finish", "stop")}]}
        payload = step.get("body", json.dumps(completion)).encode()
        with server.lock:
            server.busy -= 1
        self.send_response(step.get("status", 200))
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload) + step.get("missing", 0)))
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeModel) as server:
        vars(server).update(lock=threading.Lock(), seen=[], script=[], busy=0, busiest=0, delay=0)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()
