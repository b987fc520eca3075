"""A stand-in for Google Cloud Storage on loopback: as much of its JSON API as our clients use.

They are gcsfs, TensorStore and ArrayRecord's C++ library. Unlike the emulators on PyPI, it honours
`ifGenerationMatch`, on which checkpoints and locks depend, and it can add latency, fail requests
and damage objects. The bucket `EMPTY` may be listed but not described, as with objectAdmin.
"""

import asyncio
import base64
import contextlib
import datetime
import hashlib
import importlib.metadata
import itertools
import json
import re
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import google_crc32c
from aiohttp import web
from packaging.version import Version

NAME, EMPTY = "test-bucket", "empty-bucket"


def environment(address):
    """Points every client at `address`, and away from credentials and metadata servers."""
    endpoints = "STORAGE_EMULATOR_HOST CLOUD_STORAGE_EMULATOR_ENDPOINT TENSORSTORE_GCS_HTTP_URL"
    metadata = "GCE_METADATA_HOST GCE_METADATA_ROOT GCE_METADATA_IP"
    # Real buckets get gcsfs's extended class. Older releases of it ask for a bucket's layout by
    # gRPC, and some ask Google itself whatever the endpoint, so those get the plain class.
    extended = Version(importlib.metadata.version("gcsfs")) >= Version("2026.12")
    return {
        **dict.fromkeys(endpoints.split(), f"http://{address}"),
        **dict.fromkeys(metadata.split(), address),
        "NO_GCE_CHECK": "true",
        "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "GCSFS_NO_TELEMETRY": "1",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": str(extended).lower(),
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "EPATH_USE_TF": "false",
    }


@contextlib.contextmanager
def serving(latency=0.0):
    """Gives the address of a server in another process."""
    arguments = [sys.executable, str(Path(__file__)), str(latency)]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process.stdout.readline().decode().strip()
        finally:
            process.kill()


def downloads(address):
    """Returns the requests so far for each object's content."""
    with urllib.request.urlopen(f"http://{address}/downloads") as answer:
        return json.load(answer)


def _control(address, verb, **values):
    urllib.request.urlopen(f"http://{address}/{verb}", json.dumps(values).encode()).close()


@contextlib.contextmanager
def failing(address, matching="", status=503, times=None, after=0):
    """Fails the requests in whose "METHOD /unquoted/url?query" the pattern `matching` is found.

    The first `after` of them pass, and then `times` fail, by default all until the block ends.
    With `status=None`, the connection is closed without an answer.
    """
    _control(address, "fail", matching=matching, status=status, times=times, after=after)
    try:
        yield
    finally:
        _control(address, "fail")


def damage(address, url, content):
    """Replaces an object's bytes but not its checksums, as a fault in transit would.

    For an object that was damaged before its upload, just write the damaged bytes to it.
    """
    _control(address, "damage", name=str(url).split("/", 3)[3], content=content.hex())


def error(status):
    content = {"error": {"code": status, "message": "stand-in", "errors": []}}
    return web.json_response(content, status=status)


def parts_of(body, content_type):
    boundary = re.search(r'boundary="?([^";]+)', content_type)[1].encode()
    pieces = re.split(rb"(?:^|\r?\n)--" + re.escape(boundary), body)[1:-1]
    return [re.split(rb"\r?\n\r?\n", piece, maxsplit=1)[1] for piece in pieces]


class Bucket:
    def __init__(self, latency):
        self.latency, self.objects, self.uploads, self.downloads = latency, {}, {}, {}
        self.counter, self.failure = itertools.count(1), {}

    def fails(self, request):
        failure, line = self.failure, f"{request.method} {urllib.parse.unquote(request.raw_path)}"
        if not failure or not re.search(failure["matching"], line):
            return False
        failure["after"] -= 1
        return 0 < -failure["after"] <= (failure["times"] or float("inf"))

    def refusal(self, name, query):
        current = self.objects[name][0]["generation"] if name in self.objects else "0"
        if query.get("ifGenerationMatch", current) != current:
            return error(412)
        if query.get("ifGenerationNotMatch") == current:
            return web.Response(status=304)
        return None

    def store(self, name, content, query):
        if (refusal := self.refusal(name, query)) is not None:
            return refusal
        now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z"
        about = {"kind": "storage#object", "bucket": NAME, "name": name, "size": str(len(content))}
        about |= {"generation": str(next(self.counter)), "metageneration": "1"}
        about |= {"timeCreated": now, "updated": now}
        about["md5Hash"] = base64.b64encode(hashlib.md5(content).digest()).decode()
        about["crc32c"] = base64.b64encode(google_crc32c.value(content).to_bytes(4)).decode()
        self.objects[name] = about, content
        return web.json_response(about)

    def upload(self, request, body):
        query = request.query
        if number := query.get("upload_id"):
            name, first_query, received = self.uploads[number]
            received += body
            if request.headers.get("Content-Range", "").endswith("/*"):
                return web.Response(status=308, headers={"Range": f"bytes=0-{len(received) - 1}"})
            return self.store(name, bytes(self.uploads.pop(number)[2]), first_query)
        if query["uploadType"] == "media":
            return self.store(query["name"], body, query)
        if query["uploadType"] == "multipart":
            about, content = parts_of(body, request.headers["Content-Type"])
            return self.store(json.loads(about)["name"], content, query)
        number = str(next(self.counter))
        self.uploads[number] = query.get("name") or json.loads(body)["name"], query, bytearray()
        return web.Response(headers={"Location": str(request.url.with_query(upload_id=number))})

    def listing(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        items, prefixes = [], set()
        for name in sorted(name for name in self.objects if name.startswith(prefix)):
            if not query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                continue
            if delimiter and delimiter in name[len(prefix) :]:
                prefixes.add(name[: name.index(delimiter, len(prefix)) + 1])
            else:
                items.append(self.objects[name][0])
        page = {"items": items, "prefixes": sorted(prefixes)}
        return web.json_response({"kind": "storage#objects"} | {k: v for k, v in page.items() if v})

    def download(self, request, name):
        about, content = self.objects[name]
        self.downloads[name] = self.downloads.get(name, 0) + 1
        headers = {"x-goog-generation": about["generation"], "x-goog-metageneration": "1"}
        headers["x-goog-hash"] = f"crc32c={about['crc32c']},md5={about['md5Hash']}"
        if "Range" not in request.headers:
            return web.Response(body=content, headers=headers)
        start, stop, _ = request.http_range.indices(len(content))
        if start >= len(content):
            return error(416)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        return web.Response(status=206, body=memoryview(content)[start:stop], headers=headers)

    def delete_many(self, body):
        answers = []
        for name in re.findall(r"DELETE \S+/o/([^\s?]+)", body.decode()):
            found = self.objects.pop(urllib.parse.unquote(name), None)
            status = "204 No Content" if found else "404 Not Found"
            answers.append(
                f"--b\r\nContent-Type: application/http\r\n\r\nHTTP/1.1 {status}\r\n\r\n"
            )
        headers = {"Content-Type": "multipart/mixed; boundary=b"}
        return web.Response(body=("".join(answers) + "--b--\r\n").encode(), headers=headers)

    async def answer(self, request):
        if request.headers.get("Expect"):
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body, path = await request.content.read(), request.rel_url.raw_path
        await asyncio.sleep(self.latency)
        if path == "/downloads":
            return web.json_response(self.downloads)
        if path == "/fail":
            self.failure = json.loads(body)
            return web.Response()
        if path == "/damage":
            given = json.loads(body)
            about, content = self.objects[given["name"]][0], bytes.fromhex(given["content"])
            self.objects[given["name"]] = about | {"size": str(len(content))}, content
            return web.Response()
        if self.fails(request):
            if not self.failure["status"]:
                request.transport.close()
            return error(self.failure["status"] or 503)
        if route := re.fullmatch(rf"/storage/v1/b/{EMPTY}(/o)?/?", path):
            return web.json_response({"kind": "storage#objects"}) if route[1] else error(403)
        if path.startswith("/batch/"):
            return self.delete_many(body)
        route = re.fullmatch(rf"(/upload|/download)?/storage/v1/b/{NAME}(/o)?/?(.*)", path)
        if not route:
            return error(404)
        if not route[2]:
            return web.json_response(
                {"name": NAME, "location": "US-WEST4", "locationType": "region"}
            )
        if route[1] == "/upload":
            return self.upload(request, body)
        if not (name := urllib.parse.unquote(route[3])):
            return self.listing(request.query)
        if name not in self.objects:
            return error(404)
        if (refusal := self.refusal(name, request.query)) is not None:
            return refusal
        if request.method == "DELETE":
            del self.objects[name]
            return web.Response(status=204)
        if request.query.get("alt") == "media":
            return self.download(request, name)
        return web.json_response(self.objects[name][0])


async def serve(latency):
    handler = web.Server(Bucket(latency).answer, access_log=None)
    server = await asyncio.get_running_loop().create_server(handler, "127.0.0.1", 0, backlog=1024)
    print(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)  # Until the process that started this one is gone.


if __name__ == "__main__":
    asyncio.run(serve(float(sys.argv[1])))
