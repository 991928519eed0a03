"""A store that wants a login, and a webhook, both on loopback."""

import json
import socket
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import StreamRequestHandler, ThreadingTCPServer


class Ftp(StreamRequestHandler):
    """As much of FTP as fsspec speaks. Its refusals quote the password, as a careless server's may."""

    disable_nagle_algorithm = True

    def handle(self):
        self.password, self.offset = None, 0
        self.say("220 ready")
        for line in self.rfile:
            verb, _, argument = line.decode().rstrip("\r\n").partition(" ")
            try:
                self.say(self.answer(verb, argument))
            except OSError as error:
                self.say(f"550 {error.strerror}")

    def say(self, text):
        self.wfile.write(f"{text}\r\n".encode())

    def answer(self, verb, argument):
        path = self.server.root / argument.lstrip("/")
        if verb == "USER":
            return "331 and the password"
        if verb == "PASS":
            self.password = argument
        if self.password != self.server.password:
            return f"530 {self.password} is wrong"
        if verb == "STOR" and self.server.is_full(argument):
            return f"552 no room for the owner of {self.password}"
        match verb:
            case "PASV":
                self.listener = socket.create_server(("127.0.0.1", 0))
                high, low = divmod(self.listener.getsockname()[1], 256)
                return f"227 (127,0,0,1,{high},{low})"
            case "MLSD" | "LIST":
                kinds = {each: "dir" if each.is_dir() else "file" for each in path.iterdir()}
                self.transfer(
                    "".join(f"type={k};size=0; {each.name}\r\n" for each, k in kinds.items()).encode()
                )
            case "RETR":
                self.transfer(path.read_bytes())
            case "REST":  # fsspec sends a file of over 64 KiB in pieces.
                self.offset = int(argument)
            case "STOR":
                start, self.offset = path.read_bytes()[: self.offset] if self.offset else b"", 0
                (draft := self.server.root / f".{uuid.uuid4().hex}").write_bytes(start + self.transfer())
                draft.replace(path)
            case "MKD":
                path.mkdir(parents=True, exist_ok=True)
            case "DELE":
                path.unlink()
            case "RNFR":
                self.source = path
                return "350 to what"
            case "RNTO":
                self.source.replace(path)
        return "250 done"

    def transfer(self, content=None):
        self.say("150 go on")
        with self.listener, self.listener.accept()[0] as data, data.makefile("rb") as stream:
            return stream.read() if content is None else data.sendall(content)


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def running(server):
    with server:
        server.place = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def ftp_store(root, password):
    root.mkdir()
    server = ThreadingTCPServer(("127.0.0.1", 0), Ftp)
    server.daemon_threads, server.root, server.password = True, root, password
    server.is_full = lambda path: False
    return running(server)


def webhook_server():
    server = HTTPServer(("127.0.0.1", 0), Webhook)
    server.posts, server.status = [], 200
    return running(server)
