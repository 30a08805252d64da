"""An HTTP proxy in front of a real server, by which a test can fail, delay or hold single requests."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def refusal(status, code, message):
    """An error in the form of S3's and Azure's."""
    return status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


SLOW_DOWN = refusal(503, "SlowDown", "Please reduce your request rate.")
HANG_UP = 0, b""


class Proxy:
    """`rule(request)` returns None to pass a request on, or a status and a body to answer with.

    One without a `target` is a mock, whose rule answers everything. With `tls`, an SSLContext, it serves HTTPS.
    """

    def __init__(self, target=None, tls=None):
        self.rule = lambda request: None
        proxy = self
        self.before_continue = lambda request: None
        """Called when only the headers have been read, before `Expect: 100-continue` is answered."""
        self.read_body = lambda request, size: request.rfile.read(size)
        self._closing = threading.Event()

        class Request(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def handle(self):
                with contextlib.suppress(OSError, http.client.HTTPException):
                    super().handle()

            def handle_expect_100(self):
                proxy.before_continue(self)
                return super().handle_expect_100()

            def relay(self):
                self.body = proxy.read_body(self, int(self.headers.get("Content-Length", 0)))
                status, body, *headers = proxy.rule(self) or self.forward()
                if not status:
                    self.close_connection = True
                    return
                self.send_response_only(status)
                stated = {name.lower(): value for name, value in headers}.get("content-length", 0)
                length = stated if self.command == "HEAD" else len(body)
                for name, value in [
                    *(each for each in headers if each[0].lower() not in _OWN),
                    ("Content-Length", length),
                ]:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

            def forward(self):
                with contextlib.closing(http.client.HTTPConnection(target.removeprefix("http://"))) as server:
                    headers = {name: value for name, value in self.headers.items() if name != "Expect"}
                    server.request(self.command, self.path, self.body or None, headers)
                    reply = server.getresponse()
                    return reply.status, reply.read(), *reply.getheaders()

            do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = do_PATCH = relay

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Request)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def never_answer(self, *_):
        """Holds the connection open and silent."""
        self._closing.wait()
        raise ConnectionAbortedError

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()


_OWN = ("content-length", "transfer-encoding", "connection")
