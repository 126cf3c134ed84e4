"""A Hugging Face hub on loopback, with one model and faults on request."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "mock/model"
OLD_NAME = "mock/renamed"
WEIGHTS = "model.safetensors"
PAGE_ENTRIES = 2


def describe(name, data):
    git = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    entry = {"type": "file", "path": name, "size": len(data), "oid": git}
    if name.endswith(".safetensors"):
        entry["lfs"] = {
            "oid": hashlib.sha256(data).hexdigest(),
            "size": len(data),
            "pointerSize": 130,
        }
    return entry


class Hub:
    def __init__(self, files):
        self.commits = {}
        self.refs = {}
        self.push("main", files)
        self.described = {}  # Commits that a stale mirror names for refs, whatever it serves.
        self.unlisted = set()  # Commits whose lists of files it lacks.
        self.requests = []  # (path, headers)
        self.token = None
        self.gated = False  # Anyone may list the files, and only the token may fetch them.
        self.claimed_sizes = {}
        self.piece_bytes = None  # The most that one answer holds.
        self.rate_limit = lambda path: 0  # Seconds that this request is told to wait, if any.
        self.url = self.storage_url = ""
        # Each sends one download of the weights: (bytes from the asked offset) -> bytes to send.
        self.faults = []

    def push(self, ref, files):
        self.refs[ref] = f"{len(self.commits) + 1:040x}"
        self.commits[self.refs[ref]] = files

    def weight_downloads(self):
        return [headers for path, headers in self.requests if "/storage/" in path]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", sent=None, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "HEAD":
            return
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body if sent is None else sent)

    def do_GET(self):
        hub = self.server.hub
        hub.requests.append((self.path, self.headers))
        url = urlsplit(self.path)  # A proxy is asked for a whole URL.
        parts = [unquote(part) for part in url.path.replace(MODEL, "MODEL").split("/")[1:]]
        allowed = hub.token is None or self.headers["Authorization"] == f"Bearer {hub.token}"
        if wait_s := hub.rate_limit(url.path):
            self.reply(429, RateLimit=f'"api";r=0;t={wait_s}')
            return
        match parts:
            case ["storage", commit]:
                self.send_weights(hub, hub.commits[commit][WEIGHTS])
            case _ if OLD_NAME in url.path:
                self.reply(307, Location=self.path.replace(OLD_NAME, MODEL))
            case _ if "MODEL" not in parts or not (allowed or hub.gated):
                self.reply(401, X_Error_Code="RepoNotFound")
            case ["api", "models", "MODEL", "revision", ref] if ref in hub.refs:
                commit = (hub.refs | hub.described)[ref]
                self.reply(200, json.dumps({"id": MODEL, "sha": commit}).encode())
            case ["api", "models", "MODEL", "revision", _]:
                self.reply(404, X_Error_Code="RevisionNotFound")
            case ["api", "models", "MODEL", "tree", ref] if ref in hub.unlisted:
                self.reply(404)
            case ["api", "models", "MODEL", "tree", ref]:
                self.send_listing(hub, hub.commits[hub.refs.get(ref, ref)], url, allowed)
            case _ if not allowed:
                self.reply(403 if self.headers["Authorization"] else 401, X_Error_Code="GatedRepo")
            case ["MODEL", "resolve", ref, *path]:
                self.send_file(hub, hub.refs.get(ref, ref), "/".join(path))
            case _:
                self.reply(404)

    def do_HEAD(self):
        self.do_GET()

    def send_listing(self, hub, files, url, allowed):
        first = int(url.query.partition("cursor=")[2] or 0)
        end = first + PAGE_ENTRIES
        entries = [describe(*file) for file in files.items()]
        for entry in entries:
            entry["size"] = hub.claimed_sizes.get(entry["path"], entry["size"])
            if "lfs" in entry and not allowed:
                entry["lfs"]["oid"] = "*" * 64
        link = {"Link": f'<{hub.url}{url.path}?cursor={end}>; rel="next"'}
        self.reply(200, json.dumps(entries[first:end]).encode(), **link if entries[end:] else {})

    def send_file(self, hub, commit, name):
        data = hub.commits[commit][name]
        entry = describe(name, data)
        about = {"X_Repo_Commit": commit, "ETag": f'"{entry.get("lfs", entry)["oid"]}"'}
        if name == WEIGHTS and self.command == "GET":
            self.reply(302, Location=f"{hub.storage_url}/storage/{commit}", **about)
        else:
            self.reply(200, data, **about if self.command == "HEAD" else {})

    def send_weights(self, hub, data):
        first = int((self.headers["Range"] or "bytes=0-")[6:].partition("-")[0])
        sent = hub.faults.pop(0)(data[first:]) if hub.faults else None
        if isinstance(sent, int):
            self.reply(sent)
        elif first == 0 and not hub.piece_bytes:
            self.reply(200, data, sent)
        else:
            piece = data[first:][: hub.piece_bytes]
            span = f"bytes {first}-{first + len(piece) - 1}/{len(data)}"
            self.reply(206, piece, sent, Content_Range=span)


@contextlib.contextmanager
def listen(hub, tls=None):
    """Yields the URL of a new port that answers for `hub`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = hub
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
