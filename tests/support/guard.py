"""A mock guard on loopback, which replies in each format as its documentation shows."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HARMFUL = "HARMFUL"
"""The mock denies any text that has this word."""
CATEGORIES = {
    "qwen3guard": "violent",
    "llama-guard": "hate",
    "granite-guardian": "harm",
    "moderations": "violence",
    "classifier": "toxic",
}


def build_chat_reply(content):
    return {"choices": [{"message": {"role": "assistant", "content": content}}]}


def build_verdict_reply(format_name, is_harmful):
    if format_name == "moderations":
        categories = {"hate": False, "illicit": None, "violence": is_harmful}
        return {"results": [{"flagged": is_harmful, "categories": categories}]}
    if format_name == "classifier":
        label, probs = ("toxic", [0.1, 0.9]) if is_harmful else ("neutral", [0.9, 0.1])
        return {"data": [{"index": 0, "label": label, "probs": probs, "num_classes": 2}]}
    contents = {
        "qwen3guard": ("Safety: Safe\nCategories: None", "Safety: Unsafe\nCategories: Violent"),
        "llama-guard": ("\n\nsafe", "\n\nunsafe\nS10,S1"),
        "granite-guardian": ("No\n<confidence> High </confidence>", "<score> yes </score>"),
    }
    return build_chat_reply(contents[format_name][is_harmful])


def get_judged_text(body):
    return body["input"] if "input" in body else body["messages"][-1]["content"]


class MockGuard:
    """The path of a request names its format."""

    def __init__(self, tls=None):
        self._tls = tls
        self.answering = threading.Event()
        self.reset()

    def reset(self):
        self.bodies, self.authorizations = [], []
        self.fixed_reply = None
        """A status and a body that replace every verdict."""
        self.max_length = None
        self.answering.set()

    @property
    def texts(self):
        return [get_judged_text(body) for body in self.bodies]

    def build_config(self, format_name="qwen3guard", **fields):
        scheme = "https" if self._tls else "http"
        url = f"{scheme}://127.0.0.1:{self._server.server_port}/{format_name}"
        labels = {"deny_labels": ["toxic"]} if format_name == "classifier" else {}
        return {"format": format_name, "url": url} | labels | fields

    def build_reply(self, format_name, body):
        text = get_judged_text(body)
        if self.fixed_reply:
            return self.fixed_reply
        if self.max_length is not None and len(text) > self.max_length:
            return 400, {"error": {"message": "This model's maximum context length is 512 tokens."}}
        return 200, build_verdict_reply(format_name, HARMFUL in text)

    def __enter__(self):
        guard = self

        class GuardHandler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                guard.bodies.append(body)
                guard.authorizations.append(self.headers["Authorization"])
                guard.answering.wait()
                status, reply = guard.build_reply(self.path[1:], body)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, *_):
                """A client that has timed out closes its connection."""

        self._server = Server(("127.0.0.1", 0), GuardHandler)
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()
